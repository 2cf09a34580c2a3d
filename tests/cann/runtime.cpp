// A test double of the ACL runtime over malloc and memcpy. It keeps the two rules that the patches are about: the
// current device belongs to a thread, and the context lives while there have been more sets than resets.
#include <acl/acl.h>

#include <atomic>
#include <cstdlib>
#include <cstring>

static std::atomic<int>  users{ 0 }, context{ 1 };
static thread_local int  bound_to = 0;
thread_local const char * last_error = "";

aclError refuse(const char * reason) {
    last_error = reason;
    return 107002;
}

aclError need_binding() {
    return bound_to == context ? ACL_SUCCESS : refuse("this thread has no context");
}

static aclError allocate(void ** pointer, size_t size) {
    if (aclError error = need_binding()) return error;
    size     = (size + 127) / 128 * 128;
    *pointer = memset(aligned_alloc(128, size), 0, size);
    return ACL_SUCCESS;
}

static aclError release(void * pointer) {
    free(pointer);
    return ACL_SUCCESS;
}

aclError aclInit(const char *) {
    static std::atomic<bool> done{ false };
    return done.exchange(true) ? ACL_ERROR_REPEAT_INITIALIZE : ACL_SUCCESS;
}

// The host has eight cards.
aclError aclrtGetDeviceCount(uint32_t * count) {
    const char * visible = getenv("ASCEND_RT_VISIBLE_DEVICES");
    *count               = !visible ? 8 : atoi(visible) > 7 ? 0 : (strlen(visible) + 1) / 2;
    return ACL_SUCCESS;
}

aclError aclrtSetDevice(int32_t device) {
    uint32_t count;
    aclrtGetDeviceCount(&count);
    if ((uint32_t) device >= count) return refuse("no such device");
    ++users;
    bound_to = context;
    return ACL_SUCCESS;
}

aclError aclrtResetDevice(int32_t) {
    if (--users == 0) ++context;
    return ACL_SUCCESS;
}

aclError aclrtGetDevice(int32_t * device) {
    if (aclError error = need_binding()) return error;
    *device = 0;
    return ACL_SUCCESS;
}

aclError aclrtMemcpy(void * to, size_t, const void * from, size_t count, aclrtMemcpyKind kind) {
    if (aclError error = need_binding()) return error;
    const char * fault = getenv("ACL_DOUBLE_FAULT");
    if (fault && kind == ACL_MEMCPY_DEVICE_TO_HOST) {
        if (strcmp(fault, "nan")) return refuse(fault);
        memset(to, 0xff, count);
    } else {
        memmove(to, from, count);
    }
    return ACL_SUCCESS;
}

aclError aclrtMemcpyAsync(void * to, size_t most, const void * from, size_t count, aclrtMemcpyKind kind, aclrtStream) {
    return aclrtMemcpy(to, most, from, count, kind);
}

aclError aclrtMemset(void * pointer, size_t, int32_t value, size_t count) {
    if (aclError error = need_binding()) return error;
    memset(pointer, value, count);
    return ACL_SUCCESS;
}

aclError aclrtGetMemInfo(aclrtMemAttr, size_t * available, size_t * total) {
    *available = *total = size_t{ 64 } << 30;
    return need_binding();
}

const char * aclGetRecentErrMsg() { return last_error; }
const char * aclrtGetSocName() { return "Ascend910B3"; }
aclError aclrtMalloc(void ** pointer, size_t size, aclrtMemMallocPolicy) { return allocate(pointer, size); }
aclError aclrtMallocHost(void ** pointer, size_t size) { return allocate(pointer, size); }
aclError aclrtFree(void * pointer) { return release(pointer); }
aclError aclrtFreeHost(void * pointer) { return release(pointer); }
aclError aclrtCreateStream(aclrtStream * stream) { return allocate(stream, 1); }
aclError aclrtDestroyStream(aclrtStream stream) { return need_binding() ?: release(stream); }
aclError aclrtCreateEvent(aclrtEvent * event) { return allocate(event, 1); }
aclError aclrtDestroyEvent(aclrtEvent event) { return release(event); }
aclError aclrtRecordEvent(aclrtEvent, aclrtStream) { return need_binding(); }
aclError aclrtStreamWaitEvent(aclrtStream, aclrtEvent) { return need_binding(); }
aclError aclrtSynchronizeEvent(aclrtEvent) { return ACL_SUCCESS; }
aclError aclrtSynchronizeStream(aclrtStream) { return need_binding(); }
aclError aclrtSynchronizeDevice() { return need_binding(); }

// Refusing the granularity keeps ggml off virtual memory, and with one device it asks for no peer.
static aclError absent() { return refuse("the double lacks this call"); }
aclError aclrtMemGetAllocationGranularity(aclrtPhysicalMemProp *, aclrtMemGranularityOptions, size_t *) { return absent(); }
aclError aclrtReserveMemAddress(void **, size_t, size_t, void *, uint64_t) { return absent(); }
aclError aclrtReleaseMemAddress(void *) { return absent(); }
aclError aclrtMallocPhysical(aclrtDrvMemHandle *, size_t, const aclrtPhysicalMemProp *, uint64_t) { return absent(); }
aclError aclrtFreePhysical(aclrtDrvMemHandle) { return absent(); }
aclError aclrtMapMem(void *, size_t, size_t, aclrtDrvMemHandle, uint64_t) { return absent(); }
aclError aclrtUnmapMem(void *) { return absent(); }
aclError aclrtDeviceCanAccessPeer(int32_t *, int32_t, int32_t) { return absent(); }
aclError aclrtDeviceEnablePeerAccess(int32_t, uint32_t) { return absent(); }
