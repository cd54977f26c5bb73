// Weights in 4 or 8 bits. Each GROUP inputs of an output share a step and an offset, and each SUPERGROUP a scale:
//
//     weight = scale * (step * level + (offset - 128) * 2^(bits - 4))
//
// All but the scale is whole and fits four more bits than a level, so a supergroup's products are summed as integers.
// Inputs are rounded too, a supergroup at a time. A row's bits do not depend on the other rows.
//
// A Hadamard transform first mixes each supergroup's inputs, and the weights are stored to match. That spreads an
// outlier over all of them, where it would otherwise set the scale for the rest.
#define GROUP_ROWS (REGISTERS / 4)
#define GROUPS_IN_SUPERGROUP (SUPERGROUP / GROUP)
#define MOST_STEP 15

// Each pair is for the even and the odd outputs. A row's last supergroup ends with its last group.
typedef struct {
    words offsets[2];   // a byte for each group
    words steps[2];     // four bits for each group. The top half is the scale, a bfloat16
    words levels[][2];  // `bits` words for each group, as `level_shift` arranges them
} Supergroup;

typedef struct {
    float unit;                           // what one integer stands for
    int32_t start;                        // what the weights' -128 adds to a sum
    int32_t totals[GROUPS_IN_SUPERGROUP]; // of each group's integers
    _Alignas(64) uint32_t words[];        // bytes for 4-bit weights, 16-bit numbers for 8-bit ones, or floats
} Inputs;

typedef enum { STORED, EXPANDED, WITH_FLOATS } Form;  // of a product. The first two give the same bits

INLINE int group_bits(i64 format) { return format == INT4 ? 4 : 8; }

INLINE int input_bits(int bits, Form form) { return form == WITH_FLOATS ? 32 : 2 * bits; }

INLINE i64 supergroup_bytes(int bits) { return sizeof(Supergroup) + GROUPS_IN_SUPERGROUP * bits * sizeof(Pair); }

INLINE i64 inputs_bytes(int input_bits) { return sizeof(Inputs) + SUPERGROUP * input_bits / 8; }

// Of the supergroup that starts at input `first`.
INLINE int count_groups(i64 inputs, i64 first) { return MIN(GROUPS_IN_SUPERGROUP, CEILING(inputs - first, GROUP)); }

// So many inputs are mixed with one another. It must be a power of two.
INLINE int hadamard_size(int groups) { return GROUP * (groups & -groups); }

// Where in its word the level of an input lies. A mask gives the first half of a word's inputs; a shift, the second.
INLINE int level_shift(int input, int bits) {
    const int half = 16 / bits;
    return input % half * 2 * bits + input / half % 2 * bits;
}

INLINE words steps_of(const Supergroup *s, int g, int h) { return s->steps[h] >> 4 * g & 15; }

INLINE words offsets_of(const Supergroup *s, int g, int h, int bits) { return (s->offsets[h] >> 8 * g & 255) << (bits - 4); }

INLINE floats scales_of(const Supergroup *s, int h) { return (floats)(s->steps[h] & 0xffff0000); }

// The whole number that the scale multiplies.
INLINE floats whole_weights(const Supergroup *s, int g, int input, int h, int bits) {
    const words level = s->levels[g * bits + input * bits / 32][h] >> level_shift(input, bits) & ((1u << bits) - 1);
    return to_floats(level) * to_floats(steps_of(s, g, h)) + to_floats(offsets_of(s, g, h, bits) - (8 << bits));
}

// Every stage pairs the two halves, and so has the same shuffles.
INLINE void hadamard(floats *x, int size) {
    const int half = size / LANES / 2;
    UNROLLED for (int stage = 1; stage < size; stage *= 2) {
        floats next[SUPERGROUP / LANES];
        UNROLLED for (int i = 0; i < half; i++) zip_floats(next + 2 * i, next + 2 * i + 1, x[i] + x[i + half], x[i] - x[i + half]);
        UNROLLED for (int i = 0; i < 2 * half; i++) x[i] = next[i];
    }
}

// Writes the transform of the supergroup that starts at input `first`. Zeros stand in for what lies past the row's end.
static void mix_inputs(float *out, const float *x, i64 inputs, i64 first) {
    const int size = hadamard_size(count_groups(inputs, first));
    if (first + SUPERGROUP <= inputs) memcpy(out, x + first, SUPERGROUP * sizeof(float));
    else memcpy(memset(out, 0, SUPERGROUP * sizeof(float)), x + first, (inputs - first) * sizeof(float));
    if (size == SUPERGROUP) hadamard((floats *)out, SUPERGROUP);
    else if (size == 2 * GROUP) hadamard((floats *)out, 2 * GROUP);
    else
        for (int g = 0; g < count_groups(inputs, first); g++) hadamard((floats *)(out + g * GROUP), GROUP);
}

// 8-bit weights meet inputs of 14 bits, the most whose sums cannot overflow.
INLINE void round_inputs(Inputs *out, const float *x, int bits) {
    int32_t sizes[SUPERGROUP], whole[SUPERGROUP], largest = 0;
    memcpy(sizes, x, sizeof(sizes));
    ROLLED for (int i = 0; i < SUPERGROUP; i++) largest = MAX(largest, sizes[i] & 0x7fffffff);  // so NaN is the largest
    out->unit = float_of(largest) * (bits == 4 ? 1.0f / 127 : 1.0f / 8191) + 1e-30f;
    const float per_unit = 1 / out->unit;
    out->start = 0;
    for (int g = 0; g < GROUPS_IN_SUPERGROUP; g++) {
        int32_t total = 0;
        ROLLED for (int i = g * GROUP; i < (g + 1) * GROUP; i++) total += whole[i] = (int16_t)bits_of(x[i] * per_unit + ROUNDER);
        out->totals[g] = total, out->start -= (uint32_t)total << (bits + 3);
    }
    int8_t bytes[SUPERGROUP];
    int16_t shorts[SUPERGROUP];
    ROLLED for (int i = 0; i < SUPERGROUP; i++) bytes[i] = whole[i], shorts[i] = whole[i];
    memcpy(out->words, bits == 4 ? (void *)bytes : shorts, SUPERGROUP * bits / 4);
}

// Writes one of a tile's `height` rows into [supergroup][row], in 8, 16 or 32 bits.
static void prepare_groups(char *out, i64 height, const float *x, i64 inputs, int input_bits) {
    for (i64 first = 0; first < inputs; first += SUPERGROUP, out += height * inputs_bytes(input_bits)) {
        float mixed[SUPERGROUP];
        mix_inputs(input_bits == 32 ? (float *)((Inputs *)out)->words : mixed, x, inputs, first);
        if (input_bits == 8) round_inputs((Inputs *)out, mixed, 4);
        if (input_bits == 16) round_inputs((Inputs *)out, mixed, 8);
    }
}

INLINE const Inputs *row_of(const char *x, int row, int input_bits) { return (const Inputs *)(x + row * inputs_bytes(input_bits)); }

// The levels that meet word `j` of a group's inputs.
INLINE words levels_of(const words (*group)[2], int j, int h, int bits) {
    return group[j / 2][h] >> j % 2 * bits & (bits == 4 ? 0x0f0f0f0f : 0x00ff00ff);
}

// A group's steps and offsets, repeated for each weight of a word.
typedef struct {
    halves steps[2], offsets[2];
} Spread;

INLINE void spread_ranges(Spread *out, const Supergroup *s, int bits) {
    UNROLLED for (int h = 0; h < 2; h++) {
        const halves steps = (halves)repeat_half(s->steps[h]);
        UNROLLED for (int g = 0; g < GROUPS_IN_SUPERGROUP; g++) {
            const halves offsets = (halves)repeat_byte(s->offsets[h], g);
            out[g].steps[h] = steps >> 4 * g & 15;
            out[g].offsets[h] = offsets >> (bits - 4) & (uint16_t)(bits == 4 ? 0xffff : 0xff0);
        }
    }
}

// The whole numbers that meet word `j` of a group's inputs. No product carries into the next weight.
INLINE words expand(const words (*group)[2], const Spread *range, int j, int h, int bits) {
    return (words)((halves)levels_of(group, j, h, bits) * range->steps[h] + range->offsets[h]);
}

// Adds the products with word `j` of each row.
INLINE void add_word(words (*sums)[2], const words weights[2], const char *x, int j, int rows, int bits) {
    UNROLLED for (int r = 0; r < rows; r++) {
        const words inputs = (words){0} + row_of(x, r, 2 * bits)->words[j];
        UNROLLED for (int h = 0; h < 2; h++) {
            if (bits == 4) ADD_BYTES(sums[r][h], weights[h], inputs);
            else ADD_PAIRS(sums[r][h], weights[h], inputs);
        }
        if (!HAS_BYTE_PRODUCTS) PIN(sums[r][0], sums[r][1]);
    }
}

// Weights that are fetched for later. Asked for all at once, they would stall the arithmetic.
typedef struct {
    const char *next;
    i64 pace;  // bytes for each input
} Fetching;

INLINE void fetch_for(Fetching *ahead, int inputs, int lines) { prefetch(ahead->next, 64 * lines), ahead->next += inputs * ahead->pace; }

// Lines that the weights of so many inputs take at most.
INLINE int lines_of(int inputs, int bits) { return CEILING(inputs * supergroup_bytes(bits), 64 * SUPERGROUP); }

INLINE void add_whole_groups(words (*sums)[2], const Supergroup *s, Fetching ahead, int groups, const char *x, int rows, int bits) {
    Spread ranges[GROUPS_IN_SUPERGROUP];
    spread_ranges(ranges, s, bits);
    const words (*levels)[2] = s->levels;
    ROLLED for (int g = 0; g < groups; g++) {
        const Spread range = ranges[g];
        ROLLED for (int word = 0; word < bits; word++, levels++, x += 2 * sizeof(uint32_t)) {
            fetch_for(&ahead, 32 / bits, lines_of(32 / bits, bits));
            UNROLLED for (int j = 0; j < 2; j++) {
                READ_AGAIN(levels), READ_AGAIN(x);
                const words weights[2] = {expand(levels, &range, j, 0, bits), expand(levels, &range, j, 1, bits)};
                add_word(sums, weights, x, j, rows, bits);
            }
        }
    }
}

// An expanded supergroup holds the whole numbers in place of the levels, and so takes twice their room.
INLINE i64 expanded_bytes(int bits) { return supergroup_bytes(2 * bits); }

INLINE int can_expand(int bits) { return bits == 8 || HAS_BYTE_PRODUCTS; }

// Many rows repay expanding a panel once for all their tiles.
INLINE void expand_panel(char *out, const char *panel, i64 inputs, int bits) {
    for (i64 first = 0; first < inputs; first += SUPERGROUP, panel += supergroup_bytes(bits), out += expanded_bytes(bits)) {
        const Supergroup *s = (const Supergroup *)panel;
        Supergroup *expanded = memcpy(out, s, sizeof(Supergroup));
        Spread ranges[GROUPS_IN_SUPERGROUP];
        spread_ranges(ranges, s, bits);
        for (int g = 0; g < count_groups(inputs, first); g++)
            UNROLLED for (int j = 0; j < 2 * bits; j++)
                UNROLLED for (int h = 0; h < 2; h++)
                    expanded->levels[g * 2 * bits + j][h] = expand(s->levels + g * bits, ranges + g, j, h, bits);
    }
}

INLINE void add_expanded(words (*sums)[2], const Supergroup *s, Fetching ahead, int groups, const char *x, int rows, int bits) {
    prefetch(ahead.next, SUPERGROUP * ahead.pace);  // little, since many tiles share it
    ROLLED for (int j = 0; j < groups * 2 * bits; j++, x += sizeof(uint32_t)) {
        const words weights[2] = {s->levels[j][0], s->levels[j][1]};
        add_word(sums, weights, x, 0, rows, bits);
    }
}

// Gives the very same sums where whole bytes would overflow an instruction, by applying the two to each row's sum.
INLINE void add_nibble_group(words (*sums)[2], const Supergroup *s, int g, const char *x, int rows) {
    words parts[GROUP_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) parts[r][0] = parts[r][1] = (words){0};
    const words (*group)[2] = s->levels + g * 4;
    const char *own = x + g * GROUP;
    UNROLLED for (int j = 0; j < 8; j++) {
        READ_AGAIN(group), READ_AGAIN(own);
        const words levels[2] = {levels_of(group, j, 0, 4), levels_of(group, j, 1, 4)};
        UNROLLED for (int r = 0; r < rows; r++) {
            const words inputs = (words){0} + row_of(own, r, 8)->words[j];
            UNROLLED for (int h = 0; h < 2; h++) parts[r][h] = add_nibble_products(parts[r][h], levels[h], inputs);
            PIN(parts[r][0], parts[r][1]);
        }
    }
    UNROLLED for (int h = 0; h < 2; h++) {
        const words steps = steps_of(s, g, h), offsets = offsets_of(s, g, h, 4);
        UNROLLED for (int r = 0; r < rows; r++) {
            const words stepped = total_of_nibble_products(parts[r][h], steps);
            sums[r][h] += stepped + pair_products(offsets, (words){0} + row_of(x, r, 8)->totals[g]);
        }
    }
}

INLINE void add_supergroup(float (*out)[PANEL], const Supergroup *s, Fetching ahead, int groups, const char *x, int rows, int bits, Form form) {
    words sums[GROUP_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (words){0} + row_of(x, r, 2 * bits)->start;
    if (form == EXPANDED) add_expanded(sums, s, ahead, groups, x, rows, bits);
    else if (can_expand(bits)) add_whole_groups(sums, s, ahead, groups, x, rows, bits);
    else
        ROLLED for (int g = 0; g < groups; g++) fetch_for(&ahead, GROUP, lines_of(GROUP, 4)), add_nibble_group(sums, s, g, x, rows);
    const Pair scales = {scales_of(s, 0), scales_of(s, 1)};
    UNROLLED for (int r = 0; r < rows; r++) {
        const float unit = row_of(x, r, 2 * bits)->unit;
        UNROLLED for (int h = 0; h < 2; h++) AT(out[r] + h * LANES) += to_floats(sums[r][h]) * (scales[h] * unit);
    }
}

// The same for inputs that stay floats.
INLINE void add_unrounded(float (*out)[PANEL], const Supergroup *s, Fetching ahead, int groups, const char *x, int rows, int bits) {
    prefetch(ahead.next, SUPERGROUP * ahead.pace);
    floats sums[GROUP_ROWS][2] = {0};
    ROLLED for (int g = 0; g < groups; g++)
        ROLLED for (int word = 0; word < GROUP; word += 32 / bits)
            UNROLLED for (int k = 0; k < 32 / bits; k++)
                UNROLLED for (int h = 0; h < 2; h++) {
                    const floats weights = whole_weights(s, g, word + k, h, bits);
                    UNROLLED for (int r = 0; r < rows; r++)
                        ADD_PRODUCT(sums[r][h], weights, splat(float_of(row_of(x, r, 32)->words[g * GROUP + word + k])));
                }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int h = 0; h < 2; h++) AT(out[r] + h * LANES) += sums[r][h] * scales_of(s, h);
}

INLINE void multiply_group_rows(Tile *tile, const char *x, int rows, int bits, Form form) {
    if (rows > GROUP_ROWS || (form == EXPANDED && !can_expand(bits))) return;
    const i64 inputs = tile->inputs, panels = tile->panels, pace = tile->pace;
    const i64 bytes = form == EXPANDED ? expanded_bytes(bits) : supergroup_bytes(bits);
    for (int p = 0; p < panels; p++) memset(tile->out[p], 0, rows * sizeof(tile->out[p][0]));
    for (i64 first = 0; first < inputs; first += SUPERGROUP, x += rows * inputs_bytes(input_bits(bits, form)))
        ROLLED for (int p = 0; p < panels; p++) {
            const Supergroup *s = (const Supergroup *)(tile->panel[p] + first / SUPERGROUP * bytes);
            const Fetching ahead = {tile->ahead[p] + first * pace, pace};
            if (form == WITH_FLOATS) add_unrounded(tile->out[p], s, ahead, count_groups(inputs, first), x, rows, bits);
            else add_supergroup(tile->out[p], s, ahead, count_groups(inputs, first), x, rows, bits, form);
        }
}

// `x` holds the tile's rows, as `prepare_groups` wrote them.
APART void multiply_groups(Tile *tile, const char *x, int rows, int bits, Form form) {
#define AS(n, form) bits == 4 ? multiply_group_rows(tile, x, n, 4, form) : multiply_group_rows(tile, x, n, 8, form)
#define CALL(n) form == STORED ? AS(n, STORED) : form == EXPANDED ? AS(n, EXPANDED) : AS(n, WITH_FLOATS)
    FOR_CONSTANT(rows)
#undef CALL
}
