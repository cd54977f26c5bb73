// Products of many rows in 16-bit integers, of which x86 multiplies twice as many at once as of floats.
// Each row and each output's weights are scaled to the length REACH, so no sum can exceed REACH squared and overflow.
// The error is a fraction of bfloat16's. Training allows it, and prompts under dtype=bfloat16; a round never does.
typedef struct {
    words *weights;  // [2 panels][pair of inputs][2]
    Pair units[2];   // what one integer step stands for
} Rounded;

#if defined(X86) && LANES >= 8
#define REACH 32000.0f

int can_round(void) { return 1; }

// Never zero, and not finite if the numbers are not, so that the result is not either.
INLINE float unit_of(float squares) { return sqrtf(squares + 1e-30f) / REACH; }

INLINE words round_to_low_half(floats x, floats per_unit) { return (words)(x * per_unit + ROUNDER); }

// Writes one of a tile's `step` rows into [16 inputs][row][input], and returns its unit.
INLINE float round_row(void *to, i64 step, const float *x, i64 inputs) {
    __m256i *out = to;
    float8 squares[2] = {0};
    for (i64 i = 0; i < inputs; i += 16) squares[0] += AT8(x + i) * AT8(x + i), squares[1] += AT8(x + i + 8) * AT8(x + i + 8);
    const float unit = unit_of(sum8(squares[0] + squares[1])), per_unit = 1 / unit;
    for (i64 i = 0; i < inputs; i += 16, out += step) {
        __m256i low = _mm256_cvtps_epi32(AT8(x + i) * per_unit), high = _mm256_cvtps_epi32(AT8(x + i + 8) * per_unit);
        *out = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8);
    }
    return unit;
}

INLINE void round_panel_of(Rounded *r, int p, const char *panel, i64 pairs, int format) {
    floats a[2], b[2], squares[2][2] = {0}, per_unit[2];
    const i64 step = step_bytes(format);
    for (i64 k = 0; k < pairs; k++) {
        widen(a, panel + 2 * k * step, format), widen(b, panel + (2 * k + 1) * step, format);
        UNROLLED for (int h = 0; h < 2; h++) squares[0][h] += a[h] * a[h], squares[1][h] += b[h] * b[h];
    }
    for (int h = 0; h < 2; h++) {
        for (int i = 0; i < LANES; i++) r->units[p][h][i] = unit_of(squares[0][h][i] + squares[1][h][i]);
        per_unit[h] = 1 / r->units[p][h];
    }
    words *out = r->weights + 2 * p * pairs;
    for (i64 k = 0; k < pairs; k++) {
        widen(a, panel + 2 * k * step, format), widen(b, panel + (2 * k + 1) * step, format);
        UNROLLED for (int h = 0; h < 2; h++) {
            words low = round_to_low_half(a[h], per_unit[h]), high = round_to_low_half(b[h], per_unit[h]) << 16;
            out[2 * k + h] = (low & 0xffff) | high;
        }
    }
}

static void round_panels(Rounded *r, const Tile *tile, int format) {
    for (int p = 0; p < tile->panels; p++) {
        if (format == BFLOAT16) round_panel_of(r, p, tile->panel[p], tile->inputs / 2, BFLOAT16);
        else if (format == FLOAT16) round_panel_of(r, p, tile->panel[p], tile->inputs / 2, FLOAT16);
        else round_panel_of(r, p, tile->panel[p], tile->inputs / 2, FLOAT32);
    }
}

INLINE void multiply_rounded_rows(const Rounded *r, Tile *tile, const int32_t *inputs, const float *units, int rows) {
    const i64 pairs = tile->inputs / 2, pace = 2 * tile->pace;
    for (int p = 0; p < tile->panels; p++) {
        words sums[TILE_ROWS][2];
        UNROLLED for (int n = 0; n < rows; n++) sums[n][0] = sums[n][1] = (words){0};
        const words *weights = r->weights + 2 * p * pairs;
        const int32_t *x = inputs;
        const char *ahead = tile->ahead[p];
        for (i64 k = 0; k < pairs; k += 8, x += 8 * rows) {
            UNROLLED for (int j = 0; j < 8; j++) {
                __builtin_prefetch(ahead, 0, 2), ahead += pace;
                words w[2] = {weights[2 * (k + j)], weights[2 * (k + j) + 1]};
                PIN(w[0], w[1]);
                UNROLLED for (int n = 0; n < rows; n++) {
                    const words both = (words){0} + (uint32_t)x[8 * n + j];
                    UNROLLED for (int h = 0; h < 2; h++) ADD_PAIRS(sums[n][h], w[h], both);
                    if (!HAS_BYTE_PRODUCTS) PIN(sums[n][0], sums[n][1]);
                }
            }
        }
        UNROLLED for (int n = 0; n < rows; n++)
            UNROLLED for (int h = 0; h < 2; h++)
                AT(tile->out[p][n] + h * LANES) = to_floats(sums[n][h]) * r->units[p][h] * units[n];
    }
}

// MANY_ROWS or more, split evenly, give tiles that are at least two thirds full.
APART void multiply_rounded(const Rounded *r, Tile *tile, const int32_t *x, const float *units, int rows) {
#define SHORT_BY(n) \
    if (3 * n <= TILE_ROWS && rows == TILE_ROWS - n) multiply_rounded_rows(r, tile, x, units, TILE_ROWS - n);
    SHORT_BY(0) SHORT_BY(1) SHORT_BY(2) SHORT_BY(3) SHORT_BY(4)
}
#else
int can_round(void) { return 0; }
INLINE float round_row(void *to, i64 step, const float *x, i64 inputs) { return 0; }
INLINE void round_panels(Rounded *r, const Tile *tile, int format) {}
INLINE void multiply_rounded(const Rounded *r, Tile *tile, const int32_t *x, const float *units, int rows) {}
#endif
