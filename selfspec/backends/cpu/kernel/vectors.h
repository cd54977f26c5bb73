// Portable SIMD: the compiler lowers these vector types to AVX2, AVX-512 or NEON.
#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "interface.h"

#ifndef LANES
#if defined(__AVX512BW__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif
#if LANES == 4 && defined(__aarch64__)
#include <arm_neon.h>
#define NEON
#endif
#if LANES == 16 || defined(NEON)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else
#define INLINE static inline  // or an unoptimised build would be the slower to compile
#endif
#define APART static __attribute__((noinline))  // for a loop that needs every register
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define CEILING(a, b) (((a) + (b) - 1) / (b))
#define ALIGNED(bytes) (CEILING(bytes, 64) * 64)
#define ROUNDER 0x1.8p23f  // adding it leaves the nearest integer in a float's low bits
// ROLLED is for a short loop that should become vector code, not straight code.
#ifdef __clang__
#define UNROLLED _Pragma("clang loop unroll(full)")
#define ROLLED _Pragma("clang loop unroll(disable)")
#define SHUFFLE(type, a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define UNROLLED _Pragma("GCC unroll 16")
#define ROLLED _Pragma("GCC unroll 1")
#define SHUFFLE(type, a, b, ...) __builtin_shuffle(a, b, (type){__VA_ARGS__})
#endif

typedef float floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t integers __attribute__((vector_size(4 * LANES)));
typedef uint16_t halves __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t signed_halves __attribute__((vector_size(4 * LANES)));
typedef float float4 __attribute__((vector_size(16), aligned(4), may_alias));
typedef float float8 __attribute__((vector_size(32), aligned(4), may_alias));
typedef int32_t int8v __attribute__((vector_size(32), aligned(4), may_alias));

#define AT(pointer) (*(floats *)(pointer))
#define AT8(pointer) (*(float8 *)(pointer))

INLINE void *allocate(i64 bytes) { return aligned_alloc(64, ALIGNED(bytes)); }

// To the second-level cache, which keeps more fetches in flight than the first.
INLINE void prefetch(const char *start, i64 bytes) {
    for (i64 line = 0; line < bytes; line += 64) __builtin_prefetch(start + line, 0, 2);
}

typedef union {
    float value;
    uint32_t bits;
} Float;

INLINE uint32_t bits_of(float x) { return (Float){.value = x}.bits; }

INLINE float float_of(uint32_t bits) { return (Float){.bits = bits}.value; }

INLINE float bfloat16_value(uint16_t bits) { return float_of((uint32_t)bits << 16); }

INLINE floats to_floats(words x) { return __builtin_convertvector((integers)x, floats); }

INLINE words to_words(floats x) { return (words)__builtin_convertvector(x, integers); }

INLINE int any(words x) {
    uint64_t parts[LANES / 2], all = 0;
    memcpy(parts, &x, sizeof(x));
    for (int i = 0; i < LANES / 2; i++) all |= parts[i];
    return all != 0;
}

// Leaves a[0], b[0], a[1], b[1], ... in the two.
INLINE void zip(halves *a, halves *b) {
    uint16_t from[2][2 * LANES], to[4 * LANES];
    memcpy(from[0], a, sizeof(*a)), memcpy(from[1], b, sizeof(*b));
    ROLLED for (int i = 0; i < 2 * LANES; i++) to[2 * i] = from[0][i], to[2 * i + 1] = from[1][i];
    memcpy(a, to, sizeof(*a)), memcpy(b, to + 2 * LANES, sizeof(*b));
}

// Leaves the first halves of the two, interleaved, in `low`, and the second halves in `high`.
INLINE void zip_floats(floats *low, floats *high, floats a, floats b) {
#define PAIRS_2(n) n, n + LANES, n + 1, n + 1 + LANES
#define PAIRS_4(n) PAIRS_2(n), PAIRS_2(n + 2)
#define PAIRS_8(n) PAIRS_4(n), PAIRS_4(n + 4)
#if LANES == 16
    *low = SHUFFLE(integers, a, b, PAIRS_8(0)), *high = SHUFFLE(integers, a, b, PAIRS_8(8));
#elif LANES == 8
    *low = SHUFFLE(integers, a, b, PAIRS_4(0)), *high = SHUFFLE(integers, a, b, PAIRS_4(4));
#else
    *low = SHUFFLE(integers, a, b, PAIRS_2(0)), *high = SHUFFLE(integers, a, b, PAIRS_2(2));
#endif
}

INLINE void transpose(floats v[LANES]) {
    UNROLLED for (int stage = 1; stage < LANES; stage *= 2) {
        floats next[LANES];
        UNROLLED for (int i = 0; i < LANES / 2; i++) zip_floats(next + 2 * i, next + 2 * i + 1, v[i], v[i + LANES / 2]);
        UNROLLED for (int i = 0; i < LANES; i++) v[i] = next[i];
    }
}

INLINE floats splat(float x) { return x - (floats){0}; }

INLINE floats choose(integers condition, floats a, floats b) {
    return (floats)((condition & (integers)a) | (~condition & (integers)b));
}

// gcc does not see the single instructions in these.
#if LANES == 8 && defined(__AVX2__)
INLINE floats max_each(floats a, floats b) { return _mm256_max_ps(a, b); }
INLINE floats min_each(floats a, floats b) { return _mm256_min_ps(a, b); }
#elif LANES == 16 && defined(__AVX512F__)
INLINE floats max_each(floats a, floats b) { return _mm512_max_ps(a, b); }
INLINE floats min_each(floats a, floats b) { return _mm512_min_ps(a, b); }
#else
INLINE floats max_each(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats min_each(floats a, floats b) { return choose(a < b, a, b); }
#endif

INLINE float sum8(float8 v) { return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7])); }

INLINE float sum(floats v) {
    float total = 0;
    for (int i = 0; i < LANES; i += 4) total += (v[i] + v[i + 1]) + (v[i + 2] + v[i + 3]);
    return total;
}

INLINE float largest(floats v) {
    float top = v[0];
    for (int i = 1; i < LANES; i++) top = MAX(top, v[i]);
    return top;
}

INLINE float8 add_pairs(float8 a, float8 b) {
    return SHUFFLE(int8v, a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(int8v, a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

// Lane i of the result is the sum of v[i].
INLINE float8 sum_each(const float8 v[8]) {
    float8 a = add_pairs(add_pairs(v[0], v[1]), add_pairs(v[2], v[3]));
    float8 b = add_pairs(add_pairs(v[4], v[5]), add_pairs(v[6], v[7]));
    return SHUFFLE(int8v, a, b, 0, 1, 2, 3, 8, 9, 10, 11) + SHUFFLE(int8v, a, b, 4, 5, 6, 7, 12, 13, 14, 15);
}

// e^x = 2^n e^r, with a Taylor series for the small r. The clamp keeps later products out of slow subnormals.
INLINE floats exp_each(floats x) {
    x = min_each(splat(60), max_each(splat(-60), x));  // in this order, NaN stays NaN
    integers biased = __builtin_convertvector(x * 1.44269504f + 127.5f, integers);
    floats n = __builtin_convertvector(biased - 127, floats);
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, split so that the first product is exact
    floats series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6;
    series = ((series * r + 0.5f) * r + 1) * r + 1;
    return series * (floats)(biased << 23);
}

// The series keeps a small result's last digits, which a soft cap would magnify.
INLINE floats tanh_each(floats x) {
    const floats square = x * x;
    const floats series = ((square * (62.0f / 2835) - 17.0f / 315) * square + 2.0f / 15) * square - 1.0f / 3;
    return choose(square < 0.09f, x + x * square * series, 1 - 2 / (exp_each(2 * x) + 1));
}
