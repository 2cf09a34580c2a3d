// Enough arithmetic to follow ggml-cann's flash attention from its arguments to its result.
#include "aclnn_base.h"

#include <cmath>
#include <vector>

#ifdef __aarch64__
using Half = __fp16;
#else
using Half = _Float16;
#endif

struct aclTensor {
    std::vector<int64_t> sizes, strides;
    aclDataType          type;
    int64_t              offset;
    void *               data;

    int64_t count() const {
        int64_t product = 1;
        for (int64_t size : sizes) product *= size;
        return product;
    }

    bool contiguous() const {
        int64_t packed = 1;
        for (int axis = sizes.size(); axis--; packed *= sizes[axis])
            if (strides[axis] != packed) return false;
        return true;
    }

    // Elements are numbered in row-major order.
    int64_t place(int64_t element) const {
        int64_t at = offset;
        for (int axis = sizes.size(); axis--; element /= sizes[axis]) at += element % sizes[axis] * strides[axis];
        return at;
    }

    // Axes of size 1 are broadcast.
    int64_t element(int64_t a, int64_t b, int64_t c, int64_t d) const {
        return ((a % sizes[0] * sizes[1] + b % sizes[1]) * sizes[2] + c) * sizes[3] + d;
    }

    float get(int64_t element) const {
        const int64_t at = place(element);
        return type == ACL_FLOAT ? ((float *) data)[at] : type == ACL_FLOAT16 ? ((Half *) data)[at] : ((char *) data)[at];
    }

    void set(int64_t element, float value) {
        const int64_t at = place(element);
        if (type == ACL_FLOAT) ((float *) data)[at] = value;
        if (type == ACL_FLOAT16) ((Half *) data)[at] = value;
        if (type == ACL_BOOL) ((char *) data)[at] = value != 0;
    }
};

struct aclTensorList { std::vector<const aclTensor *> tensors; };
struct aclScalar { float value; };
struct aclIntArray {};

aclTensor * aclCreateTensor(const int64_t * sizes, uint64_t rank, aclDataType type, const int64_t * strides,
                            int64_t offset, aclFormat, const int64_t *, uint64_t, void * data) {
    return new aclTensor{ { sizes, sizes + rank }, { strides, strides + rank }, type, offset, data };
}

aclTensorList * aclCreateTensorList(const aclTensor * const * first, uint64_t count) { return new aclTensorList{ { first, first + count } }; }
aclScalar * aclCreateScalar(void * value, aclDataType type) { return new aclScalar{ type == ACL_FLOAT ? *(float *) value : 0 }; }
aclIntArray * aclCreateIntArray(const int64_t *, uint64_t) { return new aclIntArray; }
aclnnStatus aclDestroyTensor(const aclTensor * tensor) { return delete tensor, 0; }
aclnnStatus aclDestroyScalar(const aclScalar * scalar) { return delete scalar, 0; }
aclnnStatus aclDestroyIntArray(const aclIntArray * array) { return delete array, 0; }

aclnnStatus aclDestroyTensorList(const aclTensorList * list) {
    for (const aclTensor * tensor : list->tensors) delete tensor;
    return delete list, 0;
}

// What needs broadcasting or integers is left undone, as by an idle operator.
template <class Function> static aclnnStatus map(const aclTensor * in, aclTensor * out, Function function) {
    if (in->count() == out->count() && (in->type == ACL_FLOAT || in->type == ACL_FLOAT16))
        for (int64_t i = 0, count = out->count(); i < count; ++i) out->set(i, function(in->get(i), i));
    return 0;
}

aclnnStatus aclnnCastGetWorkspaceSize(const aclTensor * in, aclDataType, aclTensor * out, PLAN) {
    return map(in, out, [](float x, int64_t) { return x; });
}

aclnnStatus aclnnInplaceCopyGetWorkspaceSize(aclTensor * out, const aclTensor * in, PLAN) {
    return map(in, out, [](float x, int64_t) { return x; });
}

aclnnStatus aclnnClampMinGetWorkspaceSize(const aclTensor * in, const aclScalar * least, aclTensor * out, PLAN) {
    return map(in, out, [&](float x, int64_t) { return std::fmax(x, least->value); });
}

aclnnStatus aclnnLtScalarGetWorkspaceSize(const aclTensor * in, const aclScalar * bound, aclTensor * out, PLAN) {
    return map(in, out, [&](float x, int64_t) { return x < bound->value; });
}

aclnnStatus aclnnMulGetWorkspaceSize(const aclTensor * in, const aclTensor * other, aclTensor * out, PLAN) {
    return other->count() == in->count() ? map(in, out, [&](float x, int64_t i) { return x * other->get(i); }) : 0;
}

// Q, K, V and the result are [batch, position, head, size], and both masks [batch, head, query, key].
// The two refusals stand for what has been reported from hardware.
aclnnStatus aclnnFusedInferAttentionScoreV2GetWorkspaceSize(
    const aclTensor * query, const aclTensorList * keys, const aclTensorList * values, const aclTensor * added,
    const aclTensor * blocked, UNUSED_INPUTS, int64_t heads, double scale, int64_t, int64_t, char *, int64_t key_heads,
    int64_t, int64_t, int64_t, int64_t, bool, int64_t, int64_t, aclTensor * out, void *, PLAN) {
    const aclTensor *key = keys->tensors[0], *value = values->tensors[0];
    const int64_t    rows = query->sizes[1], length = key->sizes[1], size = query->sizes[3];
    if (rows > 1 && !(key->contiguous() && value->contiguous() && query->contiguous())) return refuse("key must be contiguous");
    for (int64_t i = 0; added && i < added->count(); ++i)
        if (!std::isfinite(added->get(i))) return refuse("the additive term is not finite");

    for (int64_t row = 0; row < rows; ++row) {
        for (int64_t head = 0; head < heads; ++head) {
            const int64_t       key_head = head / (heads / key_heads);
            std::vector<double> sum(size);
            double              total = 0;
            for (int64_t at = 0; at < length; ++at) {
                if (blocked && blocked->get(blocked->element(0, head, row, at))) continue;
                double score = added ? added->get(added->element(0, head, row, at)) : 0;
                if (score <= -1e4) return refuse("a blocked position is missing from the boolean mask");
                for (int64_t i = 0; i < size; ++i)
                    score += scale * query->get(query->element(0, row, head, i)) * key->get(key->element(0, at, key_head, i));
                for (int64_t i = 0; i < size; ++i) sum[i] += std::exp(score) * value->get(value->element(0, at, key_head, i));
                total += std::exp(score);
            }
            for (int64_t i = 0; i < size; ++i) out->set(out->element(0, row, head, i), sum[i] / total);
        }
    }
    return 0;
}

// ggml-cann declares this one itself.
extern "C" aclnnStatus aclnnRotaryPositionEmbeddingGetWorkspaceSize() { return 0; }
extern "C" aclnnStatus aclnnRotaryPositionEmbedding() { return need_binding(); }
