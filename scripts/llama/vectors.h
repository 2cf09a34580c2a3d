// The widest vector of floats that the processor has, and the few things that products.cpp does with one.

#pragma once

#include <immintrin.h>

#include <cstdint>

namespace {

#ifdef __AVX512F__

using Floats = __m512;
constexpr int LANES = 16;
constexpr int REGISTERS = 32;

Floats load(const float * values) { return _mm512_loadu_ps(values); }
Floats load(const uint16_t * halves) { return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *) halves)); }
Floats load(const int8_t * bytes) {
    return _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(_mm_loadu_si128((const __m128i *) bytes)));
}
void store(uint16_t * halves, Floats values) {
    _mm256_storeu_si256((__m256i *) halves, _mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm512_fmadd_ps(a, b, sum); }

// Eight lanes with the same total.
__m256 fold(__m512 sum) {
    return _mm512_castps512_ps256(sum) + _mm256_castpd_ps(_mm512_extractf64x4_pd(_mm512_castps_pd(sum), 1));
}

#else

using Floats = __m256;
constexpr int LANES = 8;
constexpr int REGISTERS = 16;

Floats load(const float * values) { return _mm256_loadu_ps(values); }
Floats load(const uint16_t * halves) { return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *) halves)); }
Floats load(const int8_t * bytes) {
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_loadl_epi64((const __m128i *) bytes)));
}
void store(uint16_t * halves, Floats values) {
    _mm_storeu_si128((__m128i *) halves, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
}
Floats multiply_add(Floats a, Floats b, Floats sum) { return _mm256_fmadd_ps(a, b, sum); }

#endif

__m256 fold(__m256 sum) { return sum; }

// Writes the total of each of four vectors.
template <typename Sum>
void store_totals(float * totals, const Sum * sums) {
    const __m256 first = _mm256_hadd_ps(fold(sums[0]), fold(sums[1]));
    const __m256 second = _mm256_hadd_ps(fold(sums[2]), fold(sums[3]));
    const __m256 halves = _mm256_hadd_ps(first, second);
    _mm_storeu_ps(totals, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
}

}  // namespace
