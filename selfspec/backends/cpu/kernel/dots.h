// Sums of integer products, in each CPU's own instructions. A lane holds four bytes, or two 16-bit numbers.
#if LANES == 16 && defined(__AVX512BW__)
#define X86(name) _mm512_##name
typedef __m512i native;
#elif LANES == 8 && defined(__AVX2__)
#define X86(name) _mm256_##name
typedef __m256i native;
#elif LANES == 4 && defined(__SSSE3__)
#define X86(name) _mm_##name
typedef __m128i native;
#endif

#if LANES == 16 && defined(__AVX512VNNI__)
#define VNNI(name) _mm512_##name##_epi32
#elif LANES == 8 && defined(__AVXVNNI__)
#define VNNI(name) _mm256_##name##_avx_epi32
#endif

// Adds both products of signed 16-bit numbers to each lane.
INLINE words add_pair_products(words sums, words a, words b) {
#if defined(VNNI)
    return (words)VNNI(dpwssd)((native)sums, (native)a, (native)b);
#elif defined(X86)
    return sums + (words)X86(madd_epi16)((native)a, (native)b);
#elif defined(NEON)
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return sums + (words)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#else
    const integers low = ((integers)(a << 16) >> 16) * ((integers)(b << 16) >> 16);
    return sums + (words)low + (words)(((integers)a >> 16) * ((integers)b >> 16));
#endif
}

// Adds the four products of `nibbles`, which are bytes below 16, and signed bytes. Where no instruction does all of
// that, `sums` holds partial sums, which are good for eight calls and need `total_of_nibble_products`.
INLINE words add_nibble_products(words sums, words nibbles, words bytes) {
#if defined(VNNI)
    return (words)VNNI(dpbusd)((native)sums, (native)nibbles, (native)bytes);
#elif defined(X86)
    return (words)((halves)sums + (halves)X86(maddubs_epi16)((native)nibbles, (native)bytes));
#elif defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
    return (words)vdotq_s32((int32x4_t)sums, (int8x16_t)nibbles, (int8x16_t)bytes);
#elif defined(NEON)
    const int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)nibbles), vget_low_s8((int8x16_t)bytes));
    return (words)((halves)sums + (halves)vpaddq_s16(low, vmull_high_s8((int8x16_t)nibbles, (int8x16_t)bytes)));
#else
    const signed_halves w = (signed_halves)nibbles, low = (signed_halves)((halves)bytes << 8) >> 8;
    return (words)((signed_halves)sums + (w & 0xff) * low + (w >> 8) * ((signed_halves)bytes >> 8));
#endif
}

INLINE words total_of_nibble_products(words sums) {
#if defined(VNNI) || (defined(NEON) && defined(__ARM_FEATURE_DOTPROD))
    return sums;
#else
    return add_pair_products((words){0}, sums, (words){0} + 0x10001);
#endif
}
