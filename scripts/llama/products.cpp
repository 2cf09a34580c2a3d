// Products of F16 or Q8_0 weights with a few rows, for AVX2 and AVX-512. project.cmake puts them before ggml's own.
//
// ggml's kernels wait for the weights and then compute. These fetch the next weights while they compute.

#include <cstdint>
#include <vector>

#include "ggml-cpu-impl.h"
#include "ggml.h"

#if defined(__GNUC__) && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define HAS_PRODUCTS
#include "vectors.h"

namespace {

constexpr int OUTPUTS = REGISTERS / 4;  // of a strip, which is computed a tile of rows at a time
constexpr int CACHE_LINE = 64;
constexpr int LEAST_ROWS_TO_WIDEN = LANES == 8 ? 12 : 6;  // from here on, F16's quicker steps pay for widening Q8_0

template <typename Element>
struct Matrix {
    Element * data;
    int64_t stride;  // in elements

    Element * operator[](int64_t row) const { return data + row * stride; }
    Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
};

struct Operand {
    const void * data;
    int64_t stride;

    template <typename Element>
    Matrix<const Element> of() const {
        return {static_cast<const Element *>(data), stride};
    }
};

struct Sizes {
    int64_t rows;
    int64_t depth;  // in elements
};

// A thread's outputs. They are one run, so it knows what comes next, and waits for no other thread.
struct Share {
    int64_t first;
    int64_t end;
};

// Walks over the next strip's weights while this one's are used. Past their end, a prefetch does no harm.
struct Lookahead {
    uintptr_t address;
    int64_t pace;  // in bytes

    void advance() {
        _mm_prefetch(reinterpret_cast<const char *>(address), _MM_HINT_T0);
        address += pace;
    }
};

struct F16 {
    using Weight = uint16_t;
    using Input = float;
    using Sum = Floats;
    static constexpr int MOST_ROWS = 3;  // of a tile: its sums, 3 inputs and a weight all stay in registers
    static constexpr int STEP = LANES;   // elements

    template <int ROWS>
    static void add_step(Matrix<const Weight> weights, Matrix<const Input> x, Sum (&sums)[ROWS][OUTPUTS]) {
        Floats inputs[ROWS];
        for (int row = 0; row < ROWS; row++) {
            inputs[row] = load(x[row]);
            asm("" : "+v"(inputs[row]));  // or GCC loads it again for each output
        }
        for (int output = 0; output < OUTPUTS; output++) {
            const Floats weight = load(weights[output]);
            for (int row = 0; row < ROWS; row++) {
                sums[row][output] = multiply_add(inputs[row], weight, sums[row][output]);
            }
        }
    }
};

struct Q8Block {
    static constexpr int SIZE = 32;

    uint16_t half_scale;
    int8_t bytes[SIZE];

    __m256 scale() const { return _mm256_cvtph_ps(_mm_set1_epi16(half_scale)); }
    __m256i codes() const { return _mm256_loadu_si256(reinterpret_cast<const __m256i *>(bytes)); }

    void write_halves(uint16_t * halves) const {
        const float factor = _cvtsh_ss(half_scale);
        for (int first = 0; first < SIZE; first += LANES) {
            store(halves + first, factor * load(bytes + first));
        }
    }
};

// ggml has rounded the rows to Q8_0 as well.
struct Q8 {
    using Weight = Q8Block;
    using Input = Q8Block;
    using Sum = __m256;
    static constexpr int MOST_ROWS = 4;
    static constexpr int STEP = 1;

    template <int ROWS>
    static void add_step(Matrix<const Weight> weights, Matrix<const Input> x, Sum (&sums)[ROWS][OUTPUTS]) {
        for (int output = 0; output < OUTPUTS; output++) {
            const __m256i codes = weights[output]->codes();
            const __m256i sizes = _mm256_abs_epi8(codes);  // one factor must be unsigned, so the other takes its sign
            const __m256 scale = weights[output]->scale();
            for (int row = 0; row < ROWS; row++) {
                const __m256i pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8(x[row]->codes(), codes));
                const __m256 fours = _mm256_cvtepi32_ps(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
                sums[row][output] = _mm256_fmadd_ps(fours, scale * x[row]->scale(), sums[row][output]);
            }
        }
    }
};

constexpr int64_t count_parts(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

// Prefetches in one step, so that no line is passed over.
template <typename Kind>
constexpr int64_t FETCHES = count_parts(OUTPUTS * Kind::STEP * sizeof(typename Kind::Weight), CACHE_LINE);

// The first ROWS rows of y[rows, OUTPUTS], or all if there are fewer.
template <typename Kind, int ROWS, typename Weight, typename Input>
void multiply_tile(
    Matrix<const Weight> weights, Matrix<const Input> x, Matrix<float> y, Sizes sizes, Lookahead & lookahead
) {
    if constexpr (ROWS > 1) {
        if (sizes.rows < ROWS) {
            return multiply_tile<Kind, ROWS - 1>(weights, x, y, sizes, lookahead);
        }
    }
    typename Kind::Sum sums[ROWS][OUTPUTS] = {};
    Lookahead ahead = lookahead;  // a copy stays in registers
    for (int64_t column = 0; column < sizes.depth; column += Kind::STEP) {
        for (int fetch = 0; fetch < FETCHES<Kind>; fetch++) {
            ahead.advance();
        }
        Kind::add_step(weights.from(0, column), x.from(0, column), sums);
    }
    lookahead = ahead;
    for (int row = 0; row < ROWS; row++) {
        for (int output = 0; output < OUTPUTS; output += 4) {
            store_totals(y[row] + output, sums[row] + output);
        }
    }
}

// All of y[rows, OUTPUTS]. Meanwhile the `next_bytes` bytes at `next` are fetched.
template <typename Kind, typename Weight, typename Input>
void multiply_strip(
    Matrix<const Weight> weights, Matrix<const Input> x, Matrix<float> y, Sizes sizes, const void * next,
    int64_t next_bytes
) {
    const int64_t steps = count_parts(sizes.rows, Kind::MOST_ROWS) * (sizes.depth / Kind::STEP);
    Lookahead ahead{reinterpret_cast<uintptr_t>(next), count_parts(next_bytes, steps * FETCHES<Kind>)};
    for (int64_t row = 0; row < sizes.rows; row += Kind::MOST_ROWS) {
        multiply_tile<Kind, Kind::MOST_ROWS>(weights, x.from(row), y.from(row), {sizes.rows - row, sizes.depth}, ahead);
    }
}

// What a strip reads. It is 0 for rows with gaps between them, as one head's keys have: the hardware follows those.
template <typename Weight>
int64_t bytes_to_fetch(Matrix<const Weight> weights, int64_t depth) {
    return weights.stride == depth ? OUTPUTS * depth * sizeof(Weight) : 0;
}

template <typename Kind>
void multiply(Operand any_weights, Operand any_x, Matrix<float> y, Sizes sizes, Share share) {
    const auto weights = any_weights.of<typename Kind::Weight>();
    const auto x = any_x.of<typename Kind::Input>();
    const int64_t bytes = bytes_to_fetch(weights, sizes.depth);
    for (int64_t output = share.first; output < share.end; output += OUTPUTS) {
        multiply_strip<Kind>(weights.from(output), x, y.from(0, output), sizes, weights[output + OUTPUTS], bytes);
    }
}

// Q8_0 weights with float rows. Each strip is first turned into F16, which rounds less than Q8_0 rows would.
void multiply_widened(Operand any_weights, Operand any_x, Matrix<float> y, Sizes sizes, Share share) {
    const auto weights = any_weights.of<Q8Block>();
    const int64_t bytes = bytes_to_fetch(weights, sizes.depth);
    const Sizes in_values{sizes.rows, Q8Block::SIZE * sizes.depth};
    std::vector<uint16_t> halves(OUTPUTS * in_values.depth);
    const Matrix<const uint16_t> strip{halves.data(), in_values.depth};
    for (int64_t output = share.first; output < share.end; output += OUTPUTS) {
        for (int row = 0; row < OUTPUTS; row++) {
            for (int64_t block = 0; block < sizes.depth; block++) {
                weights[output + row][block].write_halves(&halves[row * strip.stride + Q8Block::SIZE * block]);
            }
        }
        multiply_strip<F16>(strip, any_x.of<float>(), y.from(0, output), in_values, weights[output + OUTPUTS], bytes);
    }
}

using Kernel = void (*)(Operand, Operand, Matrix<float>, Sizes, Share);

// ggml offers Q8_0 weights twice: with float rows, and if that is declined, with those rounded to Q8_0.
Kernel choose_kernel(int weights_type, int x_type, Sizes sizes) {
    if (weights_type == GGML_TYPE_F16 && x_type == GGML_TYPE_F32 && sizes.depth % F16::STEP == 0) {
        return multiply<F16>;
    }
    if (weights_type == GGML_TYPE_Q8_0 && x_type == GGML_TYPE_F32 && sizes.rows >= LEAST_ROWS_TO_WIDEN) {
        return multiply_widened;
    }
    if (weights_type == GGML_TYPE_Q8_0 && x_type == GGML_TYPE_Q8_0) {
        return multiply<Q8>;
    }
    return nullptr;
}

}  // namespace
#endif

extern "C" {

#ifdef HAS_PRODUCTS
bool omni_has_products = true;  // the symbol tells this build from one without the kernels
#endif

// ggml's llamafile_sgemm, under the name that project.cmake gives it.
bool ggml_own_sgemm(
    const ggml_compute_params *, int64_t, int64_t, int64_t, const void *, int64_t, const void *, int64_t, void *,
    int64_t, int, int, int
);

// y[rows, outputs] = x[rows, depth] times weights[outputs, depth], transposed. Every thread calls it.
// Depth and strides count elements, which for Q8_0 are blocks. It returns whether it has a kernel for these types.
bool llamafile_sgemm(
    const ggml_compute_params * thread, int64_t outputs, int64_t rows, int64_t depth, const void * weights,
    int64_t weights_stride, const void * x, int64_t x_stride, void * y, int64_t y_stride, int weights_type, int x_type,
    int y_type
) {
#ifdef HAS_PRODUCTS
    if (y_type == GGML_TYPE_F32 && outputs >= OUTPUTS && rows > 0 && depth > 0) {
        if (const auto kernel = choose_kernel(weights_type, x_type, {rows, depth})) {
            const int64_t strips = outputs / OUTPUTS;
            const int64_t first = OUTPUTS * (strips * thread->ith / thread->nth);
            const int64_t end = OUTPUTS * (strips * (thread->ith + 1) / thread->nth);
            const Matrix<float> results{static_cast<float *>(y), y_stride};
            kernel({weights, weights_stride}, {x, x_stride}, results, {rows, depth}, {first, end});
            if (thread->ith == thread->nth - 1 && end < outputs) {  // the rest, in a strip that overlaps its last one
                kernel({weights, weights_stride}, {x, x_stride}, results, {rows, depth}, {outputs - OUTPUTS, outputs});
            }
            return true;
        }
    }
#endif
    return ggml_own_sgemm(
        thread, outputs, rows, depth, weights, weights_stride, x, x_stride, y, y_stride, weights_type, x_type, y_type
    );
}
}
