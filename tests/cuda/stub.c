// A CUDA library for an H100 whose kernels do nothing. Device memory is the host's, and work is only counted.
// `stub.py` adds a function that returns success for each call that is not defined here.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "driver_types.h"

typedef void *handle;

// The fields are those of `stub.Counts`.
struct { int64_t aten, triton, library, copies, replays, captured, captures, spoiled, syncs; } stub_counts;

static int add(int64_t *counter) { return __atomic_add_fetch(counter, 1, __ATOMIC_RELAXED), cudaSuccess; }

static handle new_handle(void) {
  static uintptr_t last = 0x1000;
  return (handle)__atomic_add_fetch(&last, 16, __ATOMIC_RELAXED);
}

#define CREATES(name) int name(handle *made) { return *made = new_handle(), cudaSuccess; }
#define ANSWERS(name, answer) int name(int *result) { return *result = answer, cudaSuccess; }

// The device

#define MEMORY (80ul << 30)

ANSWERS(cudaGetDeviceCount, 1) ANSWERS(cuDeviceGetCount, 1)
ANSWERS(cudaGetDevice, 0) ANSWERS(cuCtxGetDevice, 0) ANSWERS(cuDeviceGet, 0)
ANSWERS(cudaDriverGetVersion, 13000) ANSWERS(cudaRuntimeGetVersion, 13000) ANSWERS(cuDriverGetVersion, 13000)
CREATES(cuCtxGetCurrent) CREATES(cuDevicePrimaryCtxRetain)

static const int attributes[256] = {
    [cudaDevAttrComputeCapabilityMajor] = 9,
    [cudaDevAttrMultiProcessorCount] = 132,
    [cudaDevAttrWarpSize] = 32,
    [cudaDevAttrMaxThreadsPerBlock] = 1024,
    [cudaDevAttrMaxThreadsPerMultiProcessor] = 2048,
    [cudaDevAttrMaxBlocksPerMultiprocessor] = 32,
    [cudaDevAttrMaxGridDimX] = INT32_MAX,
    [cudaDevAttrMaxGridDimY] = 65535,
    [cudaDevAttrMaxGridDimZ] = 65535,
    [cudaDevAttrMaxRegistersPerBlock] = 65536,
    [cudaDevAttrMaxRegistersPerMultiprocessor] = 65536,
    [cudaDevAttrMaxSharedMemoryPerBlock] = 49152,
    [cudaDevAttrMaxSharedMemoryPerBlockOptin] = 232448,
    [cudaDevAttrMaxSharedMemoryPerMultiprocessor] = 233472,
    [cudaDevAttrL2CacheSize] = 50 << 20,
    [cudaDevAttrClockRate] = 1980000,
    [cudaDevAttrMemoryClockRate] = 2619000,
    [cudaDevAttrGlobalMemoryBusWidth] = 5120,
};
#define OF(name) attributes[cudaDevAttr##name]

int cudaDeviceGetAttribute(int *value, int name) { return *value = attributes[name & 255], cudaSuccess; }
int cuDeviceGetAttribute(int *value, int name) { return cudaDeviceGetAttribute(value, name); }

int cudaGetDeviceProperties(struct cudaDeviceProp *properties) {
  *properties = (struct cudaDeviceProp){
      .name = "NVIDIA H100 (stub)", .major = OF(ComputeCapabilityMajor), .totalGlobalMem = MEMORY,
      .multiProcessorCount = OF(MultiProcessorCount), .warpSize = OF(WarpSize), .unifiedAddressing = 1,
      .maxThreadsPerBlock = OF(MaxThreadsPerBlock), .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor), .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)}, .l2CacheSize = OF(L2CacheSize),
      .regsPerBlock = OF(MaxRegistersPerBlock), .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
      .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock), .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor), .memoryBusWidth = OF(GlobalMemoryBusWidth)};
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *is_active) { return *flags = 0, *is_active = 1, 0; }
int cuGetErrorString(int error, const char **text) { return *text = "an error of the stub", cudaSuccess; }
int cuGetExportTable(void) { return cudaErrorNotSupported; } // NVRTC would call through the table.

int cudaGetDriverEntryPointByVersion(const char *name, void **entry, unsigned version, uint64_t flags, int *status) {
  *entry = dlsym(RTLD_DEFAULT, name);
  if (status) *status = !*entry;
  return cudaSuccess;
}
int cudaGetDriverEntryPoint(const char *name, void **entry, uint64_t flags, int *status) {
  return cudaGetDriverEntryPointByVersion(name, entry, 0, flags, status);
}

// Streams and captures. A thread that waits for the GPU spoils its own capture, as in CUDA.

static __thread struct { handle stream; uint64_t id; int status; } capture;

static int enqueue(int64_t *counter) {
  if (capture.status == cudaStreamCaptureStatusInvalidated) return cudaErrorStreamCaptureInvalidated;
  return add(capture.status ? &stub_counts.captured : counter);
}

static int synchronise(void) {
  if (!capture.status) return add(&stub_counts.syncs);
  capture.status = cudaStreamCaptureStatusInvalidated;
  return cudaErrorStreamCaptureUnsupported;
}

int cudaStreamSynchronize(handle stream) { return stream == capture.stream ? synchronise() : add(&stub_counts.syncs); }
int cudaDeviceSynchronize(void) { return synchronise(); }
int cudaEventSynchronize(void) { return synchronise(); }

int cudaStreamBeginCapture(handle stream) {
  if (capture.status) return cudaErrorIllegalState;
  capture.stream = stream, capture.id = (uintptr_t)new_handle(), capture.status = cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

int cudaStreamEndCapture(handle stream, handle *graph) {
  int is_valid = capture.status == cudaStreamCaptureStatusActive;
  capture.status = cudaStreamCaptureStatusNone;
  *graph = is_valid ? new_handle() : NULL;
  add(is_valid ? &stub_counts.captures : &stub_counts.spoiled);
  return is_valid ? cudaSuccess : cudaErrorStreamCaptureInvalidated;
}

int cudaStreamGetCaptureInfo(handle stream, int *status, uint64_t *id) {
  *status = stream == capture.stream ? capture.status : cudaStreamCaptureStatusNone;
  if (id) *id = capture.id;
  return cudaSuccess;
}
int cudaStreamIsCapturing(handle stream, int *status) { return cudaStreamGetCaptureInfo(stream, status, NULL); }

int cudaGraphGetNodes(handle graph, handle *nodes, size_t *count) { return *count = 1, cudaSuccess; }
int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) { return *least = 0, *greatest = -5, cudaSuccess; }
int cudaStreamGetPriority(handle stream, int *priority) { return *priority = 0, cudaSuccess; }
int cudaEventElapsedTime(float *milliseconds) { return *milliseconds = 5, cudaSuccess; }
CREATES(cudaStreamCreate) CREATES(cudaStreamCreateWithFlags) CREATES(cudaStreamCreateWithPriority)
CREATES(cudaEventCreate) CREATES(cudaEventCreateWithFlags)
CREATES(cudaGraphInstantiate) CREATES(cudaGraphInstantiateWithFlags) CREATES(cudaUserObjectCreate)

// Memory. Addresses are never used twice, and pages that nothing touches cost nothing.

#define ADDRESSES (1ul << 42)
#define ALIGNMENT (2ul << 20)
#define LARGEST_COPY (1 << 16) // Small tensors, such as indices and scalars, keep their values between devices.

static char *start, *end;

__attribute__((constructor)) static void reserve_addresses(void) {
  start = end = mmap(NULL, ADDRESSES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static int is_on_device(const char *address) { return start <= address && address < end; }

int cudaMalloc(void **block, size_t bytes) {
  if (bytes > MEMORY) return cudaErrorMemoryAllocation;
  *block = __atomic_fetch_add(&end, (bytes / ALIGNMENT + 1) * ALIGNMENT, __ATOMIC_RELAXED);
  return cudaSuccess;
}

int cudaGetSymbolAddress(void **address) { return cudaMalloc(address, 0); }
int cudaHostAlloc(void **block, size_t bytes) { return *block = calloc(1, bytes + 1), cudaSuccess; }
int cudaMemGetInfo(size_t *free, size_t *total) { return *free = *total = MEMORY, cudaSuccess; }

int cudaMemcpyAsync(void *target, const void *source, size_t bytes) {
  if (bytes <= LARGEST_COPY && !capture.status) memmove(target, source, bytes);
  return enqueue(&stub_counts.copies);
}
int cudaMemcpy(void *target, const void *source, size_t bytes) {
  return cudaMemcpyAsync(target, source, bytes) ?: synchronise();
}
int cudaMemsetAsync(void *target, int byte, size_t bytes) {
  if (bytes <= LARGEST_COPY && !capture.status) memset(target, byte, bytes);
  return enqueue(&stub_counts.copies);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *found, void *address) {
  *found = (struct cudaPointerAttributes){.type = is_on_device(address) ? cudaMemoryTypeDevice : 0};
  return cudaSuccess;
}
int cuPointerGetAttribute(char **value, int name, char *address) {
  return *value = address, is_on_device(address) ? cudaSuccess : cudaErrorInvalidValue;
}

// Kernels

#define LAUNCHES(name, counter) int name(void) { return enqueue(&stub_counts.counter); }
LAUNCHES(cudaLaunchKernel, aten) LAUNCHES(__cudaLaunchKernel, aten) LAUNCHES(cudaLaunchKernelExC, aten)
LAUNCHES(cuLaunchKernel, triton) LAUNCHES(cuLaunchKernelEx, triton) LAUNCHES(cudaGraphLaunch, replays)
LAUNCHES(cublasGemmEx, library) LAUNCHES(cublasSgemm_v2, library) LAUNCHES(cublasSgemv_v2, library)
LAUNCHES(cublasGemmStridedBatchedEx, library) LAUNCHES(cublasSgemmStridedBatched, library)
LAUNCHES(cublasLtMatmul, library) LAUNCHES(cudnnBackendExecute, library)
CREATES(__cudaGetKernel) CREATES(cuModuleLoad) CREATES(cuModuleLoadData) CREATES(cuModuleLoadDataEx)
CREATES(cuModuleGetFunction) ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 4)

int cudaFuncGetAttributes(struct cudaFuncAttributes *found) {
  *found = (struct cudaFuncAttributes){.maxThreadsPerBlock = 1024, .ptxVersion = 90, .binaryVersion = 90, .numRegs = 32,
                                       .maxDynamicSharedSizeBytes = OF(MaxSharedMemoryPerBlock)};
  return cudaSuccess;
}

int cuFuncGetAttribute(int *value, int name) {
  enum { MAX_THREADS = 0, REGISTERS = 4 };
  return *value = name == MAX_THREADS ? 1024 : name == REGISTERS ? 32 : 0, cudaSuccess;
}

// cuBLAS and cuDNN. Each search finds one algorithm, which needs no workspace.

CREATES(cublasCreate_v2) CREATES(cublasLtCreate) CREATES(cublasLtMatmulDescCreate)
CREATES(cublasLtMatmulPreferenceCreate) CREATES(cublasLtMatrixLayoutCreate)
CREATES(cudnnCreate) CREATES(cudnnCreateTensorDescriptor) CREATES(cudnnCreateFilterDescriptor)
CREATES(cudnnCreateConvolutionDescriptor) CREATES(cudnnCreateDropoutDescriptor) CREATES(cudnnCreateRNNDescriptor)
CREATES(cudnnCreateRNNDataDescriptor) CREATES(cudnnCreateCTCLossDescriptor)
CREATES(cudnnCreateSpatialTransformerDescriptor)

#define SKIP4 handle, handle, handle, handle
int cublasGetMathMode(handle, int *mode) { return *mode = 0; }
int cublasLtMatmulAlgoGetHeuristic(SKIP4, SKIP4, handle, int *found) { return *found = 1, 0; }
size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return 13000; }
int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(SKIP4, SKIP4, size_t *bytes) { return *bytes = 0; }
int cudnnGetBatchNormalizationBackwardExWorkspaceSize(SKIP4, SKIP4, handle, handle, size_t *bytes) { return *bytes = 0; }
int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(SKIP4, handle, size_t *bytes) { return *bytes = 0; }
int cudnnBackendCreateDescriptor(int type, handle *made) { return *made = new_handle(), 0; }

int cudnnBackendGetAttribute(handle descriptor, int name, int type, int64_t wanted, int64_t *count, void *found) {
  // From cudnn_graph.h, whose declarations clash with the shortened ones here.
  enum { INT64 = 3, DESCRIPTOR = 15, INT32 = 23 };
  enum { KNOB_CHOICES = 302, ENGINE_COUNT = 802, KNOBS = 1302 };
  if (found && wanted && type == INT64) *(int64_t *)found = name == ENGINE_COUNT;
  if (found && wanted && type == INT32) *(int32_t *)found = 0;
  if (count) *count = type == INT64 || type == INT32 || (type == DESCRIPTOR && name != KNOBS && name != KNOB_CHOICES);
  return 0;
}
