// Weights in 4 or 8 bits. Each GROUP inputs of an output share a step and a zero point, a byte each:
//
//     weight = the output's scale * step * (level - zero * 2^bits / 256)
//
// Inputs are rounded too, a group at a time, to twice as many bits. A row's bits do not depend on the other rows.
#define GROUP_ROWS (REGISTERS / 4)

typedef struct {
    halves ranges;      // zero << 8 | step
    words levels[][2];  // [bits][even and odd outputs], as `level_shift` arranges them
} Group;

typedef struct {
    uint32_t words[GROUP / 2];  // 4-bit weights take bytes, which fill the first half
    float unit, total;          // what one integer stands for, and the sum of the integers
} InputGroup;

INLINE int group_bits(i64 format) { return format == INT4 ? 4 : 8; }

INLINE i64 group_bytes(int bits) { return sizeof(Group) + 2 * bits * sizeof(words); }

// Where in its word the level of an input lies. A mask gives the first half of a word's inputs; a shift, the second.
INLINE int level_shift(int input, int bits) {
    const int half = 16 / bits;
    return input % half * 2 * bits + input / half % 2 * bits;
}

INLINE void read_ranges(floats *steps, floats *zeros, const Group *group, int h, int bits) {
    const words range = (words)group->ranges >> 16 * h;
    *steps = to_floats(range & 0xff), *zeros = to_floats(range & 0xff00) * ((1 << bits) / 65536.0f);
}

INLINE void round_group(InputGroup *out, const float *x, int bits) {
    int32_t sizes[GROUP], whole[GROUP], largest = 0, total = 0;
    memcpy(sizes, x, sizeof(sizes));
    ROLLED for (int i = 0; i < GROUP; i++) largest = MAX(largest, sizes[i] & 0x7fffffff);  // so NaN is the largest
    out->unit = float_of(largest) * (1.0f / ((1 << (2 * bits - 1)) - 1)) + 1e-30f;
    const float per_unit = 1 / out->unit;
    ROLLED for (int i = 0; i < GROUP; i++) total += whole[i] = (int16_t)bits_of(x[i] * per_unit + ROUNDER);
    int8_t bytes[GROUP];
    int16_t shorts[GROUP];
    ROLLED for (int i = 0; i < GROUP; i++) bytes[i] = whole[i], shorts[i] = whole[i];
    memcpy(out->words, bits == 4 ? (void *)bytes : shorts, GROUP * bits / 4);
    out->total = total;
}

static void round_groups(InputGroup *out, const float *x, i64 inputs, int bits) {
    for (i64 k = 0; k < inputs; k += GROUP, out++) {
        float last[GROUP];
        const float *from = x + k;
        if (k + GROUP > inputs) from = memcpy(memset(last, 0, sizeof(last)), from, (inputs - k) * sizeof(float));
        if (bits == 4) round_group(out, from, 4);
        else round_group(out, from, 8);
    }
}

// Row r's inputs are x[r * stride].
INLINE void add_group(float (*out)[PANEL], const Group *group, const InputGroup *x, i64 stride, int rows, int bits) {
    const uint32_t mask = bits == 4 ? 0x0f0f0f0f : 0x00ff00ff;
    words sums[GROUP_ROWS][2];
    UNROLLED for (int r = 0; r < rows; r++) sums[r][0] = sums[r][1] = (words){0};
    UNROLLED for (int j = 0; j < 2 * bits; j++) {
        READ_AGAIN(group);
        words levels[2];
        UNROLLED for (int h = 0; h < 2; h++) levels[h] = group->levels[j / 2][h] >> j % 2 * bits & mask;
        UNROLLED for (int r = 0; r < rows; r++) {
            const words inputs = (words){0} + x[r * stride].words[j];
            UNROLLED for (int h = 0; h < 2; h++)
                sums[r][h] = (bits == 4 ? add_nibble_products : add_pair_products)(sums[r][h], levels[h], inputs);
            PIN(sums[r][0], sums[r][1]);
        }
    }
    UNROLLED for (int h = 0; h < 2; h++) {
        floats steps, zeros;
        read_ranges(&steps, &zeros, group, h, bits);
        UNROLLED for (int r = 0; r < rows; r++) {
            const floats product = to_floats(bits == 4 ? total_of_nibble_products(sums[r][h]) : sums[r][h]);
            AT(out[r] + h * LANES) += (product - zeros * x[r * stride].total) * (steps * x[r * stride].unit);
        }
    }
}

INLINE void multiply_group_rows(Tile *tile, const InputGroup *x, int rows, int bits) {
    if (rows > GROUP_ROWS) return;
    const i64 groups = CEILING(tile->inputs, GROUP), panels = tile->panels, pace = GROUP * tile->pace;
    for (int p = 0; p < panels; p++) memset(tile->out[p], 0, rows * sizeof(tile->out[p][0]));
    for (i64 g = 0; g < groups; g++)
        ROLLED for (int p = 0; p < panels; p++) {
            prefetch(tile->ahead[p] + g * pace, group_bytes(bits));
            add_group(tile->out[p], (const Group *)(tile->panel[p] + g * group_bytes(bits)), x + g, groups, rows, bits);
        }
}

// `x` holds the tile's rows: [row][group].
static void multiply_groups(Tile *tile, const InputGroup *x, int rows, int bits) {
#define CALL(n) bits == 4 ? multiply_group_rows(tile, x, n, 4) : multiply_group_rows(tile, x, n, 8)
    FOR_CONSTANT(rows)
#undef CALL
}

// The same for inputs that stay floats. A row of `x` holds whole groups, and then each group's sum.
INLINE i64 unrounded_size(i64 inputs) { return CEILING(inputs, GROUP) * (GROUP + 1); }

static void copy_groups(float *out, const float *x, i64 inputs) {
    float *totals = out + CEILING(inputs, GROUP) * GROUP;
    memcpy(memset(out, 0, unrounded_size(inputs) * sizeof(float)), x, inputs * sizeof(float));
    for (i64 k = 0; k < inputs; k += GROUP)
        *totals++ = sum8((AT8(out + k) + AT8(out + k + 8)) + (AT8(out + k + 16) + AT8(out + k + 24)));
}

INLINE void multiply_unrounded_rows(Tile *tile, const float *x, int rows, int bits) {
    if (rows > GROUP_ROWS) return;
    const i64 groups = CEILING(tile->inputs, GROUP), stride = unrounded_size(tile->inputs), count = 32 / bits;
    for (int p = 0; p < tile->panels; p++) memset(tile->out[p], 0, rows * sizeof(tile->out[p][0]));
    for (i64 g = 0; g < groups; g++)
        ROLLED for (int p = 0; p < tile->panels; p++) {
            const Group *group = (const Group *)(tile->panel[p] + g * group_bytes(bits));
            prefetch(tile->ahead[p] + g * GROUP * tile->pace, group_bytes(bits));
            floats sums[GROUP_ROWS][2] = {0}, steps, zeros;
            ROLLED for (int j = 0; j < bits; j++)
                UNROLLED for (int k = 0; k < count; k++)
                    UNROLLED for (int h = 0; h < 2; h++) {
                        const floats level = to_floats(group->levels[j][h] >> level_shift(k, bits) & ((1u << bits) - 1));
                        UNROLLED for (int r = 0; r < rows; r++)
                            ADD_PRODUCT(sums[r][h], level, splat(x[r * stride + g * GROUP + j * count + k]));
                    }
            UNROLLED for (int h = 0; h < 2; h++) {
                read_ranges(&steps, &zeros, group, h, bits);
                UNROLLED for (int r = 0; r < rows; r++)
                    AT(tile->out[p][r] + h * LANES) += (sums[r][h] - zeros * x[r * stride + groups * GROUP + g]) * steps;
            }
        }
}

static void multiply_unrounded(Tile *tile, const float *x, int rows, int bits) {
#define CALL(n) bits == 4 ? multiply_unrounded_rows(tile, x, n, 4) : multiply_unrounded_rows(tile, x, n, 8)
    FOR_CONSTANT(rows)
#undef CALL
}

// The weights of one input, without their outputs' scales.
INLINE void widen_group(floats out[2], const char *panel, i64 input, int bits) {
    const Group *group = (const Group *)(panel + input / GROUP * group_bytes(bits));
    for (int h = 0; h < 2; h++) {
        floats steps, zeros;
        read_ranges(&steps, &zeros, group, h, bits);
        const words word = group->levels[input % GROUP * bits / 32][h];
        out[h] = steps * (to_floats(word >> level_shift(input % GROUP, bits) & ((1u << bits) - 1)) - zeros);
    }
}
