// Rounds weights to the levels of groups.h. Each lane holds one output, and `w` is [input][even and odd outputs].
typedef struct {
    floats step, zero;  // as they are stored: whole numbers below 256
} Range;

INLINE float top_level(int bits) { return (1 << bits) - 1; }

INLINE floats nearest(floats x, float least, float most) {
    x = min_each(max_each(x, splat(least)), splat(most)) + ROUNDER;
    return x - ROUNDER;
}

INLINE void find_ends(floats *low, floats *high, const Pair *w, int h) {
    *low = *high = (floats){0};
    for (int k = 0; k < GROUP; k++) *low = min_each(*low, w[k][h]), *high = max_each(*high, w[k][h]);
}

// The stored range nearest to levels that lie `step` apart, around `middle`. Both are in units of the output's scale.
INLINE Range range_around(floats middle, floats step, int bits) {
    step = nearest(step, 1, 255);
    return (Range){step, nearest((top_level(bits) / 2.0f - middle / step) * (float)(256 >> bits), 0, 255)};
}

INLINE floats level_of(floats weight, floats per_step, Range range, int bits) {
    return nearest(weight * per_step + range.zero * (1.0f / (256 >> bits)), 0, top_level(bits));
}

// Returns the squared error under `range`, and the range that would best fit the same levels, by least squares.
// A large weight counts for more, since it tends to meet the inputs that matter.
INLINE floats refit(Range *next, Range range, const floats *w, floats unit, int bits) {
    const floats per_step = 1 / range.step, zero = range.zero * (1.0f / (256 >> bits));
    floats error = {0}, q = {0}, qq = {0}, e = {0}, qe = {0}, total = {0};
    for (int k = 0; k < GROUP; k++) {
        const floats level = level_of(w[k], per_step, range, bits), miss = w[k] - range.step * (level - zero);
        const floats weight = 1 + w[k] * w[k] * unit, weighted = weight * level;
        error += weight * miss * miss, e += weight * miss, qe += weighted * miss;
        q += weighted, qq += weighted * level, total += weight;
    }
    const floats slope = (total * qe - q * e) / (total * qq - q * q + 1e-3f * total * total);
    const floats centre = splat(top_level(bits) / 2);
    *next = range_around(range.step * (centre - zero) + (e - slope * q) / total + slope * centre, range.step + slope, bits);
    return error;
}

// A range that just holds the group is rarely the best for 4 bits: another trades the ends' errors for finer steps.
INLINE Range best_range(const floats *w, floats low, floats high, int bits) {
    const floats middle = (low + high) / 2, step = (high - low) / top_level(bits);
    const Range first = range_around(middle, step + (bits == 8 ? 0.5f : 0), bits);
    if (bits == 8) return first;
    Range second, unused;
    const floats unit = 1 / (first.step * first.step);
    const floats first_error = refit(&second, first, w, unit, bits);
    const integers is_better = refit(&unused, second, w, unit, bits) < first_error;
    return (Range){choose(is_better, second.step, first.step), choose(is_better, second.zero, first.zero)};
}

// `scales` gets [even and odd outputs]. It is no number where a weight is none.
INLINE void quantize_panel(char *out, Pair scales, const Pair *w, i64 groups, int bits) {
    memset(out, 0, groups * group_bytes(bits));
    for (int h = 0; h < 2; h++) {
        floats low, high, widest = splat(1e-20f), poison = {0};
        for (i64 g = 0; g < groups; g++) find_ends(&low, &high, w + g * GROUP, h), widest = max_each(widest, high - low);
        const floats scale = widest / (255 * top_level(bits)), per_scale = 1 / scale;
        for (i64 g = 0; g < groups; g++) {
            Group *group = (Group *)(out + g * group_bytes(bits));
            floats scaled[GROUP];
            for (int k = 0; k < GROUP; k++) scaled[k] = w[g * GROUP + k][h] * per_scale, poison += scaled[k] * 0;
            find_ends(&low, &high, w + g * GROUP, h);
            const Range range = best_range(scaled, low * per_scale, high * per_scale, bits);
            const floats per_step = 1 / range.step;
            group->ranges |= (halves)((to_words(range.zero) << 8 | to_words(range.step)) << 16 * h);
            for (int j = 0, count = 32 / bits; j < bits; j++) {
                words word = {0};
                UNROLLED for (int k = 0; k < count; k++)
                    word |= to_words(level_of(scaled[j * count + k], per_step, range, bits)) << level_shift(k, bits);
                group->levels[j][h] = word;
            }
        }
        scales[h] = scale + poison;
    }
}
