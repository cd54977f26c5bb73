// Products on Intel's matrix unit, AMX, which multiplies bfloat16 and sums in float32.
// Three bfloat16 parts hold all 24 bits of a float32, so splitting the input that way loses nothing.
// Rounded products keep only the first part, as a GPU would.
#if LANES == 16 && defined(__AMX_BF16__) && defined(__AVX512BF16__) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>

#define AMX_ROWS 16    // of a register
#define AMX_INPUTS 32  // of one instruction

// Linux lends the registers only to a process that asks: ARCH_REQ_XCOMP_PERM, for XFEATURE_XTILEDATA.
i64 request_amx(void) {
    static _Atomic int answer = -1;
    return answer < 0 ? answer = syscall(SYS_arch_prctl, 0x1023, 18) == 0 : answer;
}

// Registers 0 to 3 hold sums, 4 and 5 inputs, and 6 and 7 weights.
static void shape_registers(i64 slab_rows) {
    const i64 height = MIN(slab_rows, AMX_ROWS);
    struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } shapes = {.palette = 1};
    for (int i = 0; i < 8; i++) shapes.bytes[i] = 64, shapes.rows[i] = i < 6 ? height : AMX_INPUTS / 2;
    __asm__ volatile("ldtilecfg %0" ::"m"(shapes) : "memory");  // gcc's intrinsics do not say what they read
}

// Registers that stay in use slow down every switch of threads, and keep the core from its deepest sleep.
INLINE void release_registers(void) { _tile_release(); }

INLINE __m512 widen_half(__m256i half) { return (__m512)_mm512_slli_epi32(_mm512_cvtepu16_epi32(half), 16); }

// Writes one row into [block of rows][step of inputs][part][row]. The rows that fill up the last block hold anything,
// and change no other's sums.
static void split_row(void *form, i64 row, i64 slab_rows, const float *x, i64 inputs, i64 parts) {
    const i64 height = MIN(slab_rows, AMX_ROWS), steps = inputs / AMX_INPUTS;
    __m512i *out = (__m512i *)form + row / AMX_ROWS * steps * parts * height + row % AMX_ROWS;
    for (i64 step = 0; step < steps; step++, x += AMX_INPUTS) {
        __m512 low = _mm512_loadu_ps(x), high = _mm512_loadu_ps(x + LANES);
        for (i64 part = 0; part < parts; part++, out += height) {
            const __m512i both = *out = (__m512i)_mm512_cvtne2ps_pbh(high, low);
            low -= widen_half(_mm512_castsi512_si256(both)), high -= widen_half(_mm512_extracti64x4_epi64(both, 1));
        }
    }
}

INLINE void multiply_blocks(Tile *tile, int p, const __m512i *x, i64 height, i64 parts, int blocks) {
    const i64 steps = tile->inputs / AMX_INPUTS, block_size = steps * parts * height, pace = AMX_INPUTS * tile->pace;
    const char *weights = tile->panel[p], *ahead = tile->ahead[p];
    __asm__ volatile("" ::: "memory");  // the weights may just have been unpacked
    _tile_zero(0); _tile_zero(1); _tile_zero(2); _tile_zero(3);
    for (i64 step = 0; step < steps; step++, weights += 2 * AMX_INPUTS * PANEL, ahead += pace) {
        prefetch(ahead, pace);
        _tile_loadd(6, weights, 4 * PANEL);
        _tile_loadd(7, weights + 2 * PANEL, 4 * PANEL);
        for (i64 part = 0; part < parts; part++, x += height) {
            _tile_loadd(4, x, 64);
            _tile_dpbf16ps(0, 4, 6); _tile_dpbf16ps(1, 4, 7);
            if (blocks == 1) continue;
            _tile_loadd(5, x + block_size, 64);
            _tile_dpbf16ps(2, 5, 6); _tile_dpbf16ps(3, 5, 7);
        }
    }
    _tile_stored(0, tile->out[p][0], 4 * PANEL); _tile_stored(1, tile->out[p][0] + LANES, 4 * PANEL);
    if (blocks == 2) {
        _tile_stored(2, tile->out[p][AMX_ROWS], 4 * PANEL); _tile_stored(3, tile->out[p][AMX_ROWS] + LANES, 4 * PANEL);
    }
    __asm__ volatile("" ::: "memory");
}

static void multiply_split(Tile *tile, const void *x, int rows, i64 slab_rows, i64 parts) {
    for (int p = 0; p < tile->panels; p++) {
        if (rows > AMX_ROWS) multiply_blocks(tile, p, x, MIN(slab_rows, AMX_ROWS), parts, 2);
        else multiply_blocks(tile, p, x, MIN(slab_rows, AMX_ROWS), parts, 1);
    }
}
#else
i64 request_amx(void) { return 0; }
INLINE void shape_registers(i64 slab_rows) {}
INLINE void release_registers(void) {}
INLINE void split_row(void *form, i64 row, i64 slab_rows, const float *x, i64 inputs, i64 parts) {}
INLINE void multiply_split(Tile *tile, const void *x, int rows, i64 slab_rows, i64 parts) {}
#endif
