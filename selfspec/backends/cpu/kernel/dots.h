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

// ADD_PAIRS adds both products of signed 16-bit numbers to each lane, and ADD_BYTES the four of unsigned and signed bytes.
// Given a function or an intrinsic, gcc copies the sum to another register and back, which costs a third of the speed.
#if LANES == 16 && defined(__AVX512VNNI__)
#define VNNI(name, sums, a, b) __asm__ volatile(name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#elif LANES == 8 && defined(__AVXVNNI__)
#define VNNI(name, sums, a, b) __asm__ volatile("%{vex%} " name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#endif
#ifdef VNNI
#define ADD_PAIRS(sums, a, b) VNNI("vpdpwssd", sums, a, b)
#define ADD_BYTES(sums, a, b) VNNI("vpdpbusd", sums, a, b)
#define HAS_BYTE_PRODUCTS 1
#else
#define ADD_PAIRS(sums, a, b) (sums += pair_products(a, b))
#define ADD_BYTES(sums, a, b) __builtin_unreachable()
#define HAS_BYTE_PRODUCTS 0
#endif

INLINE words pair_products(words a, words b) {
#if defined(X86)
    return (words)X86(madd_epi16)((native)a, (native)b);
#elif defined(NEON)
    const int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return (words)vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
#else
    const integers low = ((integers)(a << 16) >> 16) * ((integers)(b << 16) >> 16);
    return (words)low + (words)(((integers)a >> 16) * ((integers)b >> 16));
#endif
}

// Adds the four products of `nibbles`, which are bytes below 16, and signed bytes. Where no instruction does all of
// that, `sums` holds partial sums, which are good for eight calls. Either way they need `total_of_nibble_products`.
INLINE words add_nibble_products(words sums, words nibbles, words bytes) {
#if defined(X86)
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

// Times a small factor, which costs nothing more.
INLINE words total_of_nibble_products(words sums, words factors) {
#if defined(NEON) && defined(__ARM_FEATURE_DOTPROD)
    return sums * factors;
#else
    return pair_products(sums, factors | factors << 16);
#endif
}

// Each lane's byte number `n`, or its low half, in all of that lane.
#ifdef X86
INLINE words shuffle_lanes(words x, uint32_t order) {
    words places;
    UNROLLED for (int i = 0; i < LANES; i++) places[i] = order + i % 4 * 0x04040404;
    return (words)X86(shuffle_epi8)((native)x, (native)places);
}
INLINE words repeat_byte(words x, int n) { return shuffle_lanes(x, n * 0x01010101); }
INLINE words repeat_half(words x) { return shuffle_lanes(x, 0x01000100); }
#else
INLINE words repeat_byte(words x, int n) { return (x >> 8 * n & 255) * 0x01010101; }
INLINE words repeat_half(words x) { return (x & 0xffff) * 0x00010001; }
#endif
