// Products of many rows in 16-bit integers, of which x86 multiplies twice as many at once as of floats.
// Each row and each output's weights are scaled to the length REACH, so no sum can exceed REACH squared and overflow.
// The error is a fraction of bfloat16's. Training allows it, and prompts under dtype=bfloat16; a round never does.
#define ROUNDED_ROWS 16  // fewer would not repay rounding the weights
#if (LANES == 8 && defined(__AVX2__)) || (LANES == 16 && defined(__AVX512BW__))
#define REACH 32000.0f

int can_round(void) { return 1; }

typedef struct {
    i64 pairs;              // of inputs
    int32_t *x;             // [tile][8 pairs][row][pair], as in interleave_rows: two 16-bit numbers each
    float *row_units;       // [row]: what one integer step stands for
    words *weights;         // [2 panels][pair][2]
    floats weight_units[2][2];
} Rounded;

// Each lane of `a` and `b` holds two 16-bit numbers. Adds both of their products to the lane of `sums`.
INLINE words add_products(words sums, words a, words b) {
#if LANES == 8
    return sums + (words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
#elif defined(__AVX512VNNI__)
    return (words)_mm512_dpwssd_epi32((__m512i)sums, (__m512i)a, (__m512i)b);
#else
    return sums + (words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
#endif
}

// Never zero, and not finite if the numbers are not, so that the result is not either.
INLINE float unit_of(float squares) { return sqrtf(squares + 1e-30f) / REACH; }

// Adding 1.5 * 2^23 leaves the nearest integer in a float's low bits.
INLINE words round_to_low_half(floats x, floats per_unit) { return (words)(x * per_unit + 0x1.8p23f); }

// Writes 16 inputs to every `step`-th place of `out`, and returns their unit.
INLINE float round_row(__m256i *out, i64 step, const float *x, i64 inputs) {
    float8 squares[2] = {0};
    for (i64 i = 0; i < inputs; i += 16) squares[0] += AT8(x + i) * AT8(x + i), squares[1] += AT8(x + i + 8) * AT8(x + i + 8);
    const float unit = unit_of(sum8(squares[0] + squares[1])), per_unit = 1 / unit;
    for (i64 i = 0; i < inputs; i += 16, out += step) {
        __m256i low = _mm256_cvtps_epi32(AT8(x + i) * per_unit), high = _mm256_cvtps_epi32(AT8(x + i + 8) * per_unit);
        *out = _mm256_permute4x64_epi64(_mm256_packs_epi32(low, high), 0xd8);
    }
    return unit;
}

// Leaves `x` null if the shape does not suit or memory ran out.
static Rounded round_rows(const float *x, i64 rows, i64 inputs) {
    Rounded r = {.pairs = inputs / 2};
    if (rows < ROUNDED_ROWS || inputs % 16) return r;
    if (posix_memalign((void **)&r.weights, 64, 4 * sizeof(words) * r.pairs + 4 * rows * (r.pairs + 1)))
        return (Rounded){0};
    r.x = (int32_t *)(r.weights + 4 * r.pairs), r.row_units = (float *)(r.x + rows * r.pairs);
    for (i64 t = 0; t < CEILING(rows, TILE_ROWS); t++) {
        const i64 first = tile_start(t, rows), height = tile_start(t + 1, rows) - first;
        for (i64 n = 0; n < height; n++)
            r.row_units[first + n] = round_row((__m256i *)(r.x + first * r.pairs) + n, height, x + (first + n) * inputs, inputs);
    }
    return r;
}

INLINE void round_panel_of(Rounded *r, int p, const char *panel, int format) {
    floats a[2], b[2], squares[2][2] = {0}, per_unit[2];
    const i64 step = step_bytes(format), pairs = r->pairs;
    for (i64 k = 0; k < pairs; k++) {
        widen(a, panel + 2 * k * step, format), widen(b, panel + (2 * k + 1) * step, format);
        UNROLLED for (int h = 0; h < 2; h++) squares[0][h] += a[h] * a[h], squares[1][h] += b[h] * b[h];
    }
    for (int h = 0; h < 2; h++) {
        for (int i = 0; i < LANES; i++) r->weight_units[p][h][i] = unit_of(squares[0][h][i] + squares[1][h][i]);
        per_unit[h] = 1 / r->weight_units[p][h];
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
        if (format == BFLOAT16) round_panel_of(r, p, tile->panel[p], BFLOAT16);
        else if (format == FLOAT16) round_panel_of(r, p, tile->panel[p], FLOAT16);
        else round_panel_of(r, p, tile->panel[p], FLOAT32);
    }
}

INLINE void multiply_rounded_rows(const Rounded *r, Tile *tile, i64 first, int rows) {
    const i64 pairs = r->pairs, pace = 8 * tile->pace;
    for (int p = 0; p < tile->panels; p++) {
        words sums[TILE_ROWS][2];
        UNROLLED for (int n = 0; n < rows; n++) sums[n][0] = sums[n][1] = (words){0};
        const words *weights = r->weights + 2 * p * pairs;
        const int32_t *x = r->x + first * pairs;
        const char *ahead = tile->panel[p] + tile->ahead;
        for (i64 k = 0; k < pairs; k += 8, x += 8 * rows) {
            UNROLLED for (int j = 0; j < 8; j++) {
                if (j % 4 == 0) __builtin_prefetch(ahead, 0, 2), ahead += pace;
                words w[2] = {weights[2 * (k + j)], weights[2 * (k + j) + 1]};
                PIN(w[0], w[1]);
                UNROLLED for (int n = 0; n < rows; n++) {
                    const words both = (words){0} + (uint32_t)x[8 * n + j];
                    UNROLLED for (int h = 0; h < 2; h++) sums[n][h] = add_products(sums[n][h], w[h], both);
                    PIN(sums[n][0], sums[n][1]);
                }
            }
        }
        UNROLLED for (int n = 0; n < rows; n++)
            UNROLLED for (int h = 0; h < 2; h++)
                *(floats *)(tile->out[p][n] + h * LANES) =
                    __builtin_convertvector((integers)sums[n][h], floats) * r->weight_units[p][h] * r->row_units[first + n];
    }
}

// ROUNDED_ROWS or more, split evenly, give tiles that are at least two thirds full.
static void multiply_rounded(const Rounded *r, Tile *tile, i64 first, int rows) {
#define SHORT_BY(n) \
    if (3 * n <= TILE_ROWS && rows == TILE_ROWS - n) multiply_rounded_rows(r, tile, first, TILE_ROWS - n);
    SHORT_BY(0) SHORT_BY(1) SHORT_BY(2) SHORT_BY(3) SHORT_BY(4)
}
#else
int can_round(void) { return 0; }
typedef struct {
    void *x, *weights;
} Rounded;
INLINE Rounded round_rows(const float *x, i64 rows, i64 inputs) { return (Rounded){0}; }
INLINE void round_panels(Rounded *r, const Tile *tile, int format) {}
INLINE void multiply_rounded(const Rounded *r, Tile *tile, i64 first, int rows) {}
#endif
