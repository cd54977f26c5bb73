// Matrix products for few rows: narrow weights stream from memory once, and all sums are float32.
// Each output is summed in input order, so a row gets the same bits in any batch.
#define PANEL (2 * LANES)                 // outputs that are stored side by side
#define TILE_ROWS (LANES == 16 ? 12 : 6)  // as many rows as have registers for their sums
#define PAIRED_ROWS 32                    // the same for AMX
#define FEW_ROWS 6                        // a tile reads so many in place; more are interleaved
#define RUN 16                            // inputs of one row that then lie together: a cache line
#define AHEAD (256 * LANES)               // bytes; wider vectors use up a nearer prefetch before it has arrived

// Up to so many rows, AMD's CPUs with AVX-512 stream 7% faster by their own prefetching than with ours.
#if LANES == 16 && defined(__SSE4A__)
#define UNAIDED_ROWS 2
#else
#define UNAIDED_ROWS 0
#endif

// Left alone, gcc reorders the inner loop until the sums no longer fit in registers, which costs a third of the speed.
#if (LANES == 8 && defined(__AVX2__) && defined(__FMA__)) || (LANES == 16 && defined(__AVX512F__))
#define PIN(a, b) __asm__ volatile("" : "+v"(a), "+v"(b))
#define ADD_PRODUCT(sum, a, b) __asm__ volatile("vfmadd231ps %1, %2, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define PIN(a, b)
#define ADD_PRODUCT(sum, a, b) (sum += (a) * (b))
#endif

INLINE i64 step_bytes(i64 format) { return PANEL * (format == FLOAT32 ? 4 : format == INT8 ? 1 : 2); }

INLINE floats widen_float16(const char *halves) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)halves));
#elif LANES == 8 && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)halves));
#else
    words bits;
    for (int i = 0; i < LANES; i++) bits[i] = ((const uint16_t *)halves)[i];
    return (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

INLINE floats widen_int8(const char *bytes) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *)bytes)));
#elif LANES == 8 && defined(__AVX2__)
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *)bytes)));
#else
    floats wide;
    for (int i = 0; i < LANES; i++) wide[i] = ((const int8_t *)bytes)[i];
    return wide;
#endif
}

// A bfloat16 is the top half of a float32, so a shift gives the even outputs and a mask the odd ones.
INLINE void widen(floats out[2], const char *weights, int format) {
    if (format == BFLOAT16) {
        words pairs = *(const words *)weights;
        out[0] = (floats)(pairs << 16), out[1] = (floats)(pairs & 0xffff0000);
    } else if (format == FLOAT16) {
        out[0] = widen_float16(weights), out[1] = widen_float16(weights + 2 * LANES);
    } else if (format == INT8) {
        out[0] = widen_int8(weights), out[1] = widen_int8(weights + LANES);
    } else {
        out[0] = ((const floats *)weights)[0], out[1] = ((const floats *)weights)[1];
    }
}

// The weights of one output, as in an embedding.
static void read_output(float *out, const Matrix *m, i64 output) {
    const i64 step = step_bytes(m->format), lane = output % PANEL;
    const char *panel = m->panels + output / PANEL * m->inputs * step;
    for (i64 k = 0; k < m->inputs; k++) {
        floats w[2];
        if (m->format == PAIRED) {
            widen(w, panel + (k - k % 2 + lane / LANES) * step, BFLOAT16);
            out[k] = w[k % 2][lane % LANES];
            continue;
        }
        widen(w, panel + k * step, m->format);
        out[k] = m->format == BFLOAT16 ? w[lane % 2][lane / 2] : w[lane / LANES][lane % LANES];
    }
}

// Tiles share the rows evenly.
INLINE i64 tile_start(i64 tile, i64 rows) { return rows * tile / CEILING(rows, TILE_ROWS); }

// Copies each tile's rows into [run][row][RUN]. Left a power of two apart, they would evict each other from the cache.
static float *interleave_rows(const float *x, i64 rows, i64 inputs) {
    float *copy = aligned_alloc(64, rows * CEILING(inputs, RUN) * RUN * sizeof(float)), *out = copy;
    for (i64 t = 0; copy && t < CEILING(rows, TILE_ROWS); t++) {
        const i64 first = tile_start(t, rows), end = tile_start(t + 1, rows);
        for (i64 k = 0; k < inputs; k += RUN)
            for (i64 r = first; r < end; r++, out += RUN) {
                if (k + RUN <= inputs) memcpy(out, x + r * inputs + k, RUN * sizeof(float));  // a constant size is inlined
                else memcpy(out, x + r * inputs + k, (inputs - k) * sizeof(float));
            }
    }
    return copy;
}

typedef struct {
    const float *x;
    const char *panel[2];
    i64 panels, inputs;
    i64 ahead, pace;  // prefetch from `ahead` bytes past each panel's start, moving `pace` bytes an input
    float out[2][PAIRED_ROWS][PANEL] __attribute__((aligned(64)));
} Tile;

INLINE void multiply_panels(Tile *tile, int first, int panels, int rows, int format) {
    floats sums[2][TILE_ROWS][2];
    UNROLLED for (int p = 0; p < panels; p++)
        UNROLLED for (int r = 0; r < rows; r++) sums[p][r][0] = sums[p][r][1] = (floats){0};
    const float *x = tile->x;
    const i64 inputs = tile->inputs, pace = tile->pace;
    const char *weights = tile->panel[first], *ahead = weights + tile->ahead;
    const i64 gap = (intptr_t)tile->panel[1] - (intptr_t)tile->panel[0];
    const i64 run = rows > FEW_ROWS ? RUN : inputs;
    for (i64 left = inputs; left > 0; left -= run, x += (rows - 1) * run) {
        const float *end = x + MIN(run, left);
        _Pragma("GCC unroll 2") for (; x < end; x++, weights += step_bytes(format), ahead += pace) {
            UNROLLED for (int p = 0; p < panels; p++) {
                floats w[2];
                widen(w, weights + p * gap, format);
                if (rows > UNAIDED_ROWS) __builtin_prefetch(ahead + p * gap, 0, 2);
                __asm__ volatile("" : "+r"(x));  // read again: inputs kept from the first panel would displace sums
                UNROLLED for (int r = 0; r < rows; r++) {
                    const floats input = splat(x[r * run]);
                    ADD_PRODUCT(sums[p][r][0], w[0], input);
                    ADD_PRODUCT(sums[p][r][1], w[1], input);
                }
            }
        }
    }
    UNROLLED for (int p = 0; p < panels; p++)
        UNROLLED for (int r = 0; r < rows; r++) {
            *(floats *)tile->out[first + p][r] = sums[p][r][0];
            *(floats *)(tile->out[first + p][r] + LANES) = sums[p][r][1];
        }
}

INLINE void multiply_rows(Tile *tile, int rows, int format) {
    if (rows > TILE_ROWS) return;
    if (rows <= TILE_ROWS / 2 && tile->panels == 2) {  // so few sums would wait on each other: take both panels at once
        multiply_panels(tile, 0, 2, rows, format);
    } else {
        for (int p = 0; p < tile->panels; p++) multiply_panels(tile, p, 1, rows, format);
    }
}

// Constant rows and formats let the compiler keep every sum in a register.
static void multiply_tile(Tile *tile, const float *x, const float *interleaved, i64 first, int rows, int format) {
    tile->x = rows > FEW_ROWS ? interleaved + first * CEILING(tile->inputs, RUN) * RUN : x + first * tile->inputs;
#define ROWS(n)                                                  \
    case n:                                                      \
        if (format == BFLOAT16) multiply_rows(tile, n, BFLOAT16);    \
        else if (format == FLOAT16) multiply_rows(tile, n, FLOAT16); \
        else if (format == INT8) multiply_rows(tile, n, INT8);       \
        else multiply_rows(tile, n, FLOAT32);                        \
        break;
    switch (rows) {
        ROWS(1) ROWS(2) ROWS(3) ROWS(4) ROWS(5) ROWS(6) ROWS(7) ROWS(8) ROWS(9) ROWS(10) ROWS(11) ROWS(12)
    }
}
