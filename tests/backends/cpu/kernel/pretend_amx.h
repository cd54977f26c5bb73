// Plain C for the AVX-512, VNNI and AMX instructions that the kernel uses, so that its paths for them run under AVX2.
#include <immintrin.h>
#include <stdint.h>
#include <string.h>
#include <unistd.h>

#define __AVX512BW__ 1
#define __AVX512BF16__ 1
#define __AMX_BF16__ 1
#define syscall(...) 0
__asm__(".macro ldtilecfg shapes\n.endm");  // every register keeps all 16 rows

typedef union {
    __m512i all;
    __m256i half[2];
    int8_t i8[64];
    uint8_t u8[64];
    int16_t i16[32];
    uint16_t u16[32];
    int32_t i32[16];
    uint32_t u32[16];
    float f32[16];
} Register;

static _Thread_local Register tiles[8][16];

static __m512i dot_pairs(Register sums, Register a, Register b) {
    for (int i = 0; i < 32; i++) sums.i32[i / 2] += a.i16[i] * b.i16[i];
    return sums.all;
}

static __m512i dot_bytes(Register sums, Register a, Register b) {
    for (int i = 0; i < 64; i++) sums.i32[i / 4] += a.u8[i] * b.i8[i];
    return sums.all;
}

static __m512i shuffle_bytes(Register x, Register places) {
    Register out;
    for (int i = 0; i < 64; i++) out.u8[i] = x.u8[i / 16 * 16 + places.u8[i]];
    return out.all;
}

static __m512i narrow(Register high, Register low) {
    Register out;
    for (int i = 0; i < 32; i++) {
        const uint32_t bits = (i < 16 ? low : high).u32[i % 16];
        out.u16[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    return out.all;
}

static __m512i extend(Register x) {
    Register out;
    for (int i = 0; i < 16; i++) out.u32[i] = x.u16[i];
    return out.all;
}

static float widened(uint16_t bits) { return (Register){.u32 = {(uint32_t)bits << 16}}.f32[0]; }

static void multiply_tiles(Register *sums, const Register *a, const Register *b) {
    for (int row = 0; row < 16; row++)
        for (int column = 0; column < 16; column++)
            for (int k = 0; k < 32; k++)
                sums[row].f32[column] += widened(a[row].u16[k]) * widened(b[k / 2].u16[2 * column + k % 2]);
}

#undef _mm512_slli_epi32
#undef _mm512_extracti64x4_epi64
#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define OF(x) ((Register){(__m512i)(x)})
#define VNNI(name, sums, a, b) (sums = (__v16su)(strcmp(name, "vpdpbusd") ? dot_pairs : dot_bytes)(OF(sums), OF(a), OF(b)))
#define _mm512_madd_epi16(a, b) dot_pairs((Register){0}, OF(a), OF(b))
#define _mm512_maddubs_epi16(a, b) (abort(), (__m512i){0})  // with VNNI, nothing calls it
#define _mm512_shuffle_epi8(x, places) shuffle_bytes(OF(x), OF(places))
#define _tile_release()
#define _mm512_cvtne2ps_pbh(high, low) narrow(OF(high), OF(low))
#define _mm512_cvtepu16_epi32(x) extend((Register){.half = {x}})
#define _mm512_slli_epi32(x, shift) ((__v16su)(x) << shift)
#define _mm512_castsi512_si256(x) OF(x).half[0]
#define _mm512_extracti64x4_epi64(x, which) OF(x).half[which]
#define _mm512_loadu_ps(from) (*(const __m512_u *)(from))
#define _tile_zero(t) memset(tiles[t], 0, sizeof(tiles[t]))
#define _tile_loadd(t, from, stride) for (int i = 0; i < 16; i++) memcpy(&tiles[t][i], (const char *)(from) + i * stride, 64)
#define _tile_stored(t, to, stride) for (int i = 0; i < 16; i++) memcpy((char *)(to) + i * stride, &tiles[t][i], 64)
#define _tile_dpbf16ps(sums, a, b) multiply_tiles(tiles[sums], tiles[a], tiles[b])
