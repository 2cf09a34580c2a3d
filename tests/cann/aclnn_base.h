// Stands for every aclnn header, which the torch-npu wheel lacks. operators.cpp computes the operators declared
// here. The others are declared with IDLE_OPERATOR: they take any arguments, and only insist on a bound thread.
#pragma once
#include <acl/acl.h>

typedef int32_t aclnnStatus;
struct aclTensor;
struct aclTensorList;
struct aclScalar;
struct aclIntArray;
struct aclOpExecutor;

aclError need_binding();
aclError refuse(const char * reason);

aclTensor *     aclCreateTensor(const int64_t * sizes, uint64_t rank, aclDataType type, const int64_t * strides,
                                int64_t offset, aclFormat, const int64_t *, uint64_t, void * data);
aclTensorList * aclCreateTensorList(const aclTensor * const * tensors, uint64_t count);
aclScalar *     aclCreateScalar(void * value, aclDataType type);
aclIntArray *   aclCreateIntArray(const int64_t *, uint64_t);
aclnnStatus     aclDestroyTensor(const aclTensor *);
aclnnStatus     aclDestroyTensorList(const aclTensorList *);
aclnnStatus     aclDestroyScalar(const aclScalar *);
aclnnStatus     aclDestroyIntArray(const aclIntArray *);

// An operator is two calls. The double does its work in the first, which has the arguments.
#define PLAN uint64_t *, aclOpExecutor **
#define LAUNCH(name) \
    inline aclnnStatus aclnn##name(void *, uint64_t, aclOpExecutor *, aclrtStream) { return need_binding(); }
#define IDLE_OPERATOR(name) \
    LAUNCH(name) template <class... Any> aclnnStatus aclnn##name##GetWorkspaceSize(Any...) { return 0; }
#define OPERATOR(name, ...) LAUNCH(name) aclnnStatus aclnn##name##GetWorkspaceSize(__VA_ARGS__, PLAN);

OPERATOR(Cast, const aclTensor *, aclDataType, aclTensor *)
OPERATOR(ClampMin, const aclTensor *, const aclScalar *, aclTensor *)
OPERATOR(InplaceCopy, aclTensor *, const aclTensor *)
OPERATOR(LtScalar, const aclTensor *, const aclScalar *, aclTensor *)
OPERATOR(Mul, const aclTensor *, const aclTensor *, aclTensor *)

#define UNUSED_INPUTS void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, void *, \
    void *, void *, void *, void *, void *, void *, void *
OPERATOR(FusedInferAttentionScoreV2, const aclTensor * query, const aclTensorList * keys, const aclTensorList * values,
         const aclTensor * added, const aclTensor * blocked, UNUSED_INPUTS, int64_t, double scale, int64_t, int64_t, char *,
         int64_t, int64_t, int64_t, int64_t, int64_t, bool, int64_t, int64_t, aclTensor * out, void *)

inline aclnnStatus aclnnCalculateMatmulWeightSizeV2(const aclIntArray *, aclDataType, size_t *) {
    return refuse("weight NZ is on");
}
