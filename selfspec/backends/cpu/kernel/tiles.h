// Matrix products for few rows: narrow weights stream from memory once, and all sums are float32.
// Each output is summed in input order, so a row gets the same bits in any batch.
#define PANEL (2 * LANES)              // outputs that are stored side by side
#define TILE_ROWS (REGISTERS * 3 / 8)  // as many rows as have registers for their sums
#define PAIRED_ROWS 32                 // the same for AMX
#define FEW_ROWS 6                     // a tile reads so many in place; more are interleaved
#define RUN 16                         // inputs of one row that then lie together: a cache line
#define AHEAD (256 * LANES)            // bytes; wider vectors use up a nearer prefetch before it has arrived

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
#elif defined(NEON)
#define PIN(a, b) __asm__ volatile("" : "+w"(a), "+w"(b))
#define ADD_PRODUCT(sum, a, b) (sum = vfmaq_f32(sum, a, b))
#else
#define PIN(a, b)
#define ADD_PRODUCT(sum, a, b) (sum += (a) * (b))
#endif

// Values that were kept from an earlier read would displace sums.
#define READ_AGAIN(pointer) ({ __asm__ volatile("" : "+r"(pointer)); })

// Runs CALL(rows) with a constant, which lets the compiler keep every sum in a register.
#define CASE(n) case n: CALL(n); break;
#define FOR_CONSTANT(rows) \
    switch (rows) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12) }

typedef floats Pair[2];  // a number for each output of a panel

INLINE int is_grouped(const Matrix *m) { return m->format == INT8 || m->format == INT4; }

// Of one input of a panel, in the plain formats.
INLINE i64 step_bytes(i64 format) { return PANEL * (format == FLOAT32 ? 4 : 2); }

INLINE i64 panel_bytes(const Matrix *m) {
    if (is_grouped(m)) return PANEL * (8 * CEILING(m->inputs, SUPERGROUP) + CEILING(m->inputs, GROUP) * (m->format == INT4 ? GROUP / 2 : GROUP));
    return m->inputs * (m->format == TWELVE ? PANEL * 3 / 2 : step_bytes(m->format));
}

INLINE const char *panel_at(const Matrix *m, i64 panel) { return m->panels + panel * panel_bytes(m); }

INLINE floats widen_float16(const char *from) {
#if LANES == 16 && defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *)from));
#elif LANES == 8 && defined(__F16C__)
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *)from));
#elif defined(NEON)
    return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16((const uint16_t *)from)));
#else
    words bits;
    for (int i = 0; i < LANES; i++) bits[i] = ((const uint16_t *)from)[i];
    return (floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
#endif
}

// A bfloat16 is the top half of a float32, so a shift gives the even outputs and a mask the odd ones.
INLINE void widen(Pair out, const char *weights, int format) {
    if (format == BFLOAT16) {
        words pairs = *(const words *)weights;
        out[0] = (floats)(pairs << 16), out[1] = (floats)(pairs & 0xffff0000);
    } else if (format == FLOAT16) {
        out[0] = widen_float16(weights), out[1] = widen_float16(weights + 2 * LANES);
    } else {
        out[0] = ((const floats *)weights)[0], out[1] = ((const floats *)weights)[1];
    }
}

// Copies one of a tile's `height` rows into [run][row][RUN]. Left a power of two apart, they would evict each other.
INLINE void interleave_row(float *out, i64 height, const float *x, i64 inputs) {
    for (i64 k = 0; k < inputs; k += RUN, out += height * RUN) {
        if (k + RUN <= inputs) memcpy(out, x + k, RUN * sizeof(float));  // a constant size is inlined
        else memcpy(out, x + k, (inputs - k) * sizeof(float));
    }
}

// The products of up to two panels with a few rows.
typedef struct {
    const char *panel[2];
    const char *ahead[2];  // to prefetch from, moving `pace` bytes an input
    i64 panels, inputs, pace;
    float out[2][PAIRED_ROWS][PANEL] __attribute__((aligned(64)));
} Tile;

INLINE void multiply_panels(Tile *tile, const float *x, int first, int panels, int rows, int format) {
    floats sums[2][TILE_ROWS][2];
    UNROLLED for (int p = 0; p < panels; p++)
        UNROLLED for (int r = 0; r < rows; r++) sums[p][r][0] = sums[p][r][1] = (floats){0};
    const i64 inputs = tile->inputs, pace = tile->pace;
    const char *weights = tile->panel[first], *ahead = tile->ahead[first];
    const i64 gap = (intptr_t)tile->panel[1] - (intptr_t)tile->panel[0];
    const i64 gap_ahead = (intptr_t)tile->ahead[1] - (intptr_t)tile->ahead[0];
    const i64 run = rows > FEW_ROWS ? RUN : inputs;
    for (i64 left = inputs; left > 0; left -= run, x += (rows - 1) * run) {
        const float *end = x + MIN(run, left);
        _Pragma("GCC unroll 2") for (; x < end; x++, weights += step_bytes(format), ahead += pace) {
            UNROLLED for (int p = 0; p < panels; p++) {
                floats w[2];
                widen(w, weights + p * gap, format);
                if (rows > UNAIDED_ROWS) __builtin_prefetch(ahead + p * gap_ahead, 0, 2);
                READ_AGAIN(x);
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

INLINE void multiply_rows(Tile *tile, const float *x, int rows, int format) {
    if (rows > TILE_ROWS) return;
    if (rows <= TILE_ROWS / 2 && tile->panels == 2) {  // so few sums would wait on each other: take both panels at once
        multiply_panels(tile, x, 0, 2, rows, format);
    } else {
        for (int p = 0; p < tile->panels; p++) multiply_panels(tile, x, p, 1, rows, format);
    }
}

// `x` holds the tile's rows, interleaved if they are more than FEW_ROWS.
APART void multiply_floats(Tile *tile, const float *x, int rows, int format) {
#define CALL(n)                                                     \
    if (format == BFLOAT16) multiply_rows(tile, x, n, BFLOAT16);    \
    else if (format == FLOAT16) multiply_rows(tile, x, n, FLOAT16); \
    else multiply_rows(tile, x, n, FLOAT32)
    FOR_CONSTANT(rows)
#undef CALL
}
