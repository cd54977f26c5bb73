// Rounds weights to the levels of groups.h, and reads them back. Each lane holds one output.
//
// Calibration is GPTQ's (Frantar and others, 2022), within each supergroup: the weights that are still to be rounded
// make up for each one's error, as far as their inputs go together with its input.
typedef struct {
    floats step, offset;  // whole numbers, as in `weight = scale * (step * level + offset - 128 * 2^(bits - 4))`
} Range;

typedef float Feedback[SUPERGROUP][SUPERGROUP];  // how much of the error of one input's weight each later one takes

INLINE float top_level(int bits) { return (1 << bits) - 1; }

INLINE floats nearest(floats x, floats least, floats most) {
    x = min_each(max_each(x, least), most) + ROUNDER;
    return x - ROUNDER;
}

// The transform of `hadamard`, along the inputs of a panel. Done twice, it multiplies by its size.
static void mix_weights(Pair *w, int groups) {
    for (int gap = 1; gap < hadamard_size(groups); gap *= 2)
        for (Pair *a = w; a < w + groups * GROUP; a += gap)
            for (const Pair *end = a + gap; a < end; a++)
                UNROLLED for (int h = 0; h < 2; h++) {
                    const floats first = a[0][h], second = a[gap][h];
                    a[0][h] = first + second, a[gap][h] = first - second;
                }
}

INLINE void find_ends(floats *low, floats *high, const floats *w) {
    *low = *high = w[0];
    for (int k = 1; k < GROUP; k++) *low = min_each(*low, w[k]), *high = max_each(*high, w[k]);
}

// The nearest range that can be stored, and whose top level still fits.
INLINE Range range_from(floats offset, floats step, int bits) {
    const float unit = 1 << (bits - 4);
    const floats most = nearest((top_level(bits + 4) - top_level(bits) * step) / unit - 0.499f, splat(0), splat(255));
    return (Range){step, unit * nearest(offset / unit, splat(0), most)};
}

INLINE floats level_of(floats weight, floats per_step, Range range, int bits) {
    return nearest((weight - range.offset) * per_step, splat(0), splat(top_level(bits)));
}

// Moves the range to where it best fits the levels that it gives, and returns the squared error that is left.
INLINE floats refit(Range *range, const floats *w, int bits) {
    const floats per_step = 1 / range->step, before = range->offset;
    floats squares = {0}, total = {0};
    for (int k = 0; k < GROUP; k++) {
        const floats miss = w[k] - before - range->step * level_of(w[k], per_step, *range, bits);
        squares += miss * miss, total += miss;
    }
    *range = range_from(before + total / (float)GROUP, range->step, bits);
    const floats moved = range->offset - before;
    return squares - moved * (2 * total - moved * (float)GROUP);
}

// A range that just holds the group is rarely the best for 4 bits: another trades the ends' errors for finer steps.
INLINE Range best_range(const floats *w, int bits) {
    floats low, high, least_error = splat(INFINITY);
    find_ends(&low, &high, w);
    const floats margin = splat(bits == 8 ? 1 << (bits - 4) : 0);  // for the offset's own rounding
    const floats wide = nearest((high - low + margin) / top_level(bits) + 0.5f, splat(1), splat(MOST_STEP));
    Range best = range_from((low + high - wide * top_level(bits)) / 2, wide, bits);
    for (int finer = 0; bits == 4 && finer < 3; finer++)
        for (int side = -1; side < 2; side++) {
            const floats step = max_each(wide - (float)finer, splat(1));
            Range range = range_from((low + high - step * (top_level(bits) + side * (2.0f / 3))) / 2, step, bits);
            const floats error = refit(&range, w, bits);
            const integers is_better = error < least_error;
            best = (Range){choose(is_better, range.step, best.step), choose(is_better, range.offset, best.offset)};
            least_error = min_each(error, least_error);
        }
    return best;
}

// The least scale that reaches every weight, as a bfloat16. It is no number where a weight is none.
INLINE floats best_scale(const floats *w, int groups, int bits) {
    floats low, high, scale = splat(1e-30f), poison = {0};
    for (int g = 0; g < groups; g++) {
        find_ends(&low, &high, w + g * GROUP);
        scale = max_each(scale, max_each(max_each(high, -low) / (127.0f * (1 << (bits - 4))), (high - low) / (MOST_STEP * (top_level(bits) - (bits == 8)))));
    }
    for (int k = 0; k < groups * GROUP; k++) poison += w[k] * 0;
    return (floats)(((words)scale + 0xffff) & 0xffff0000) + poison;
}

// Fills half `h` of a supergroup. It overwrites `w`.
INLINE void quantize_half(Supergroup *out, int h, floats *w, int groups, const Feedback *feedback, int bits) {
    const floats scale = best_scale(w, groups, bits), per_scale = 1 / scale;
    for (int k = 0; k < groups * GROUP; k++) w[k] = w[k] * per_scale + (float)(8 << bits);
    out->steps[h] = (words)scale & 0xffff0000, out->offsets[h] = (words){0};
    for (int g = 0; g < groups; g++) {
        const Range range = best_range(w + g * GROUP, bits);
        const floats per_step = 1 / range.step;
        out->steps[h] |= (to_words(range.step) & 15) << 4 * g;
        out->offsets[h] |= (to_words(range.offset) >> (bits - 4) & 255) << 8 * g;
        for (int j = 0; j < bits; j++) out->levels[g * bits + j][h] = (words){0};
        for (int k = g * GROUP; k < (g + 1) * GROUP; k++) {
            const floats level = level_of(w[k], per_step, range, bits), miss = w[k] - range.offset - range.step * level;
            out->levels[k * bits / 32][h] |= to_words(level) << level_shift(k, bits);
            for (int later = k + 1; feedback && later < groups * GROUP; later++) w[later] -= miss * (*feedback)[k][later];
        }
    }
}

// `w` is [input][even and odd outputs], and is overwritten. `feedback` may be null, or has one for each supergroup.
INLINE void quantize_panel(char *out, Pair *w, i64 inputs, const Feedback *feedback, int bits) {
    for (i64 first = 0; first < inputs; first += SUPERGROUP, out += supergroup_bytes(bits)) {
        const int groups = count_groups(inputs, first);
        const float per_size = 1.0f / hadamard_size(groups);
        mix_weights(w + first, groups);
        for (int h = 0; h < 2; h++) {
            floats half[SUPERGROUP];
            for (int k = 0; k < groups * GROUP; k++) half[k] = w[first + k][h] * per_size;
            quantize_half((Supergroup *)out, h, half, groups, feedback ? feedback + first / SUPERGROUP : NULL, bits);
        }
    }
}

INLINE void dequantize_panel(Pair *w, const char *panel, i64 inputs, int bits) {
    for (i64 first = 0; first < inputs; first += SUPERGROUP, w += SUPERGROUP, panel += supergroup_bytes(bits)) {
        const Supergroup *s = (const Supergroup *)panel;
        const int groups = count_groups(inputs, first);
        for (int g = 0; g < groups; g++)
            for (int k = 0; k < GROUP; k++)
                UNROLLED for (int h = 0; h < 2; h++) w[g * GROUP + k][h] = whole_weights(s, g, k, h, bits) * scales_of(s, h);
        mix_weights(w, groups);
    }
}
