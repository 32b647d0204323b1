// The CUDA runtime, as far as a cmake bundle uses it. Memory and launches are handed to Python.
#include <cuda_runtime_api.h>

#include <cstring>
#include <map>

extern "C" {
void* (*allocate_hook)(size_t);
int (*launch_hook)(const char*, const unsigned*, const unsigned*, size_t, void**);
int pool_allocations, has_pools = 1;
static std::map<const void*, size_t> asked_shared;

static std::map<const void*, const char*>& names() {
    static std::map<const void*, const char*> known;
    return known;
}

void** __cudaRegisterFatBinary(void*) { return nullptr; }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
void __cudaRegisterVar() {}
void __cudaRegisterFunction(void**, const char* function, char*, const char* name) { names()[function] = name; }
char __cudaInitModule(void**) { return 0; }

cudaError_t cudaLaunchKernel(const void* function, dim3 grid, dim3 block, void** arguments, size_t shared, cudaStream_t) {
    if (shared > 48 << 10 && shared > asked_shared[function]) return cudaErrorInvalidValue;
    return cudaError_t(launch_hook(names().at(function), &grid.x, &block.x, shared, arguments));
}
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) { return out->ptxVersion = 90, cudaSuccess; }
cudaError_t cudaFuncSetAttribute(const void* function, cudaFuncAttribute attribute, int value) {
    if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > 227 << 10) return cudaErrorInvalidValue;
    return asked_shared[function] = value, cudaSuccess;
}
cudaError_t cudaMalloc(void** out, size_t size) { return *out = allocate_hook(size), cudaSuccess; }
cudaError_t cudaMallocAsync(void** out, size_t size, cudaStream_t) {
    return has_pools ? (pool_allocations++, cudaMalloc(out, size)) : cudaErrorNotSupported;
}
cudaError_t cudaDeviceGetAttribute(int* out, cudaDeviceAttr attribute, int) {
    if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) return *out = 227 << 10, cudaSuccess;
    return *out = has_pools, attribute == cudaDevAttrMemoryPoolsSupported ? cudaSuccess : cudaErrorInvalidValue;
}
cudaError_t cudaMemset(void* to, int value, size_t size) { return std::memset(to, value, size), cudaSuccess; }
cudaError_t cudaMemsetAsync(void* to, int value, size_t size, cudaStream_t) { return cudaMemset(to, value, size); }
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
    return std::memcpy(to, from, size), cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t) {
    return cudaMemcpy(to, from, size, kind);
}
const char* cudaGetErrorString(cudaError_t) { return "the launch failed"; }

#define SUCCEEDS(name, ...) cudaError_t name(__VA_ARGS__) { return cudaSuccess; }
SUCCEEDS(cudaGetDevice, int*)
SUCCEEDS(cudaFree, void*)
SUCCEEDS(cudaFreeAsync, void*, cudaStream_t)
SUCCEEDS(cudaStreamCreate, cudaStream_t*)
SUCCEEDS(cudaStreamCreateWithFlags, cudaStream_t*, unsigned)
SUCCEEDS(cudaStreamSynchronize, cudaStream_t)
SUCCEEDS(cudaStreamIsCapturing, cudaStream_t, cudaStreamCaptureStatus*)
SUCCEEDS(cudaStreamDestroy, cudaStream_t)
SUCCEEDS(cudaStreamWaitEvent, cudaStream_t, cudaEvent_t, unsigned)
SUCCEEDS(cudaEventCreateWithFlags, cudaEvent_t*, unsigned)
SUCCEEDS(cudaEventRecord, cudaEvent_t, cudaStream_t)
SUCCEEDS(cudaEventDestroy, cudaEvent_t)
}
