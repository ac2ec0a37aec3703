// The CUDA runtime, and the few calls of the driver and of cuBLAS that torch needs beside it.
// Device memory is host memory. Copies are real, and kernels keep their place in line but compute
// nothing: operators.cpp does that.
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "device.h"

// An event. CUDA's headers declare cudaEvent_t as a pointer to a struct of this name.
struct CUevent_st {
    Position position;
};

struct Block {
    size_t bytes;
    cudaMemoryType type;
};

struct Launch {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
};

static std::mutex lock;  // For events and blocks.
static std::map<const char *, Block> &blocks = *new std::map<const char *, Block>;
static thread_local Launch next_launch;

// The kernel behind torch.cuda._sleep, which is the only one that takes time.
static std::atomic<const void *> sleep_kernel;

static Position position_of(cudaEvent_t event) {
    std::lock_guard guard(lock);
    return event->position;
}

static cudaError_t allocate(void **memory, size_t bytes, cudaMemoryType type) {
    *memory = mmap(nullptr, bytes ?: 1, PROT_READ | PROT_WRITE,
                   MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (*memory == MAP_FAILED) return cudaErrorMemoryAllocation;
    if (type == cudaMemoryTypeDevice) {
        context().gpu = current_gpu;
        context().bytes += bytes;
    }
    std::lock_guard guard(lock);
    blocks[static_cast<char *>(*memory)] = {bytes, type};
    return cudaSuccess;
}

static cudaMemoryType type_of(const void *pointer) {
    std::lock_guard guard(lock);
    auto found = blocks.upper_bound(static_cast<const char *>(pointer));
    if (found == blocks.begin()) return cudaMemoryTypeUnregistered;
    auto &[start, block] = *--found;
    return pointer < start + block.bytes ? block.type : cudaMemoryTypeUnregistered;
}

// Work that keeps the GPU busy for this long at its full clock, from when its turn comes.
static Work busy_for(double seconds) {
    return [seconds, end = 0.0]() mutable {
        if (!end) {
            end = now() + seconds * FULL_CLOCK_MHZ / node().gpus[context().gpu].clock_mhz();
            context().busy_until = std::max(context().busy_until.load(), end);
        }
        return now() >= end;
    };
}

static cudaError_t launch(const void *kernel, void **arguments, cudaStream_t stream) {
    int64_t nanoseconds = kernel == sleep_kernel ? *static_cast<int64_t *>(arguments[0]) : 0;
    enqueue(stream, busy_for(nanoseconds / 1e9));
    launched_on = stream;
    return cudaSuccess;
}

// operators.cpp links to torch, so it cannot be preloaded. It is loaded when torch first asks for
// the current device, which it does before any operator that launches a kernel.
static void load_operators() {
    static void *library = dlopen("libfakecuda_operators.so", RTLD_NOW);
    if (!library) fail(dlerror());
}

extern "C" {

// Kernels

void **__cudaRegisterFatBinary(void *) {
    static void *handle;
    return &handle;
}

void __cudaRegisterFunction(void **, const void *kernel, char *, const char *name) {
    if (strstr(name, "11spin_kernel")) sleep_kernel = kernel;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    next_launch = {grid, block, shared, stream};
    return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    *grid = next_launch.grid;
    *block = next_launch.block;
    *shared = next_launch.shared;
    *stream = next_launch.stream;
    return 0;
}

int __cudaGetKernel(const void **kernel, const void *function) {
    *kernel = function;
    return 0;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3, dim3, void **arguments, size_t,
                             cudaStream_t stream) {
    return launch(kernel, arguments, stream);
}

int __cudaLaunchKernel(const void *kernel, dim3, dim3, void **arguments, size_t,
                       cudaStream_t stream) {
    return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments) {
    return launch(kernel, arguments, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes *out, const void *) {
    *out = {};
    out->maxThreadsPerBlock = 1024;
    out->ptxVersion = out->binaryVersion = 90;
    return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *count, const void *, int,
                                                                   size_t, unsigned) {
    *count = 2;
    return cudaSuccess;
}

// Devices

cudaError_t cudaGetDeviceCount(int *count) {
    *count = gpu_count();
    return cudaSuccess;
}

cudaError_t cudaGetDevice(int *gpu) {
    load_operators();
    *gpu = current_gpu;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int gpu) {
    if (gpu >= gpu_count()) return cudaErrorInvalidDevice;
    current_gpu = gpu;
    context();
    return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
    synchronize_device();
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
    *version = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *out, int gpu) {
    *out = {};
    strcpy(out->name, "Fake GPU");
    out->major = 9;
    out->totalGlobalMem = GPU_BYTES;
    out->pciBusID = FIRST_PCI_BUS + gpu;
    out->uuid.bytes[15] = gpu;
    out->multiProcessorCount = 132;
    out->warpSize = out->maxBlocksPerMultiProcessor = 32;
    out->maxThreadsPerBlock = 1024;
    out->maxThreadsPerMultiProcessor = 2048;
    out->regsPerBlock = out->regsPerMultiprocessor = 65536;
    out->sharedMemPerBlock = out->sharedMemPerBlockOptin = out->sharedMemPerMultiprocessor = 48
                                                                                             << 10;
    for (int axis = 0; axis < 3; axis++) {
        out->maxThreadsDim[axis] = 1024;
        out->maxGridSize[axis] = axis ? 65535 : INT32_MAX;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr which, int) {
    switch (which) {
        case cudaDevAttrComputeCapabilityMajor: *value = 9; break;
        case cudaDevAttrMultiProcessorCount: *value = 132; break;
        case cudaDevAttrMaxGridDimX: *value = INT32_MAX; break;
        default: *value = 0;
    }
    return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) {
    *can = 0;
    return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) {
    *least = 0;
    *most = -5;
    return cudaSuccess;
}

// Memory

cudaError_t cudaMalloc(void **memory, size_t bytes) {
    return allocate(memory, bytes, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void **memory, size_t bytes, unsigned) {
    return allocate(memory, bytes, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void *memory) {
    if (!memory) return cudaSuccess;
    synchronize_device();
    std::lock_guard guard(lock);
    Block block = blocks.extract(static_cast<char *>(memory)).mapped();
    if (block.type == cudaMemoryTypeDevice) context().bytes -= block.bytes;
    munmap(memory, block.bytes);
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *memory) { return cudaFree(memory); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *free = GPU_BYTES - context().bytes;
    *total = GPU_BYTES;
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *out, const void *pointer) {
    *out = {};
    out->type = type_of(pointer);
    out->device = current_gpu;
    out->devicePointer = out->hostPointer = const_cast<void *>(pointer);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    enqueue(stream, [=] {
        memset(to, value, bytes);
        return true;
    });
    return cudaSuccess;
}

// As in CUDA, pageable memory is read at once, and a copy into it blocks.
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
    std::shared_ptr<std::string> staged;
    if (type_of(from) == cudaMemoryTypeUnregistered) {
        staged = std::make_shared<std::string>(static_cast<const char *>(from), bytes);
        from = staged->data();
    }
    enqueue(stream, [to, from, bytes, staged] {
        memmove(to, from, bytes);
        return true;
    });
    return type_of(to) == cudaMemoryTypeUnregistered ? cudaStreamSynchronize(stream) : cudaSuccess;
}

cudaError_t cudaMemcpyPeerAsync(void *to, int, const void *from, int, size_t bytes,
                                cudaStream_t stream) {
    return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind kind) {
    cudaMemcpyAsync(to, from, bytes, kind, nullptr);
    return cudaStreamSynchronize(nullptr);
}

// Streams and events

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) {
    *stream = new_stream();
    return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new_stream();
    return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) {
    *priority = 0;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    synchronize(end_of(stream));
    return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
    return end_of(stream).is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
    Position position = position_of(event);
    if (!position.is_reached()) enqueue(stream, [=] { return position.is_reached(); });
    return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus *status,
                                     unsigned long long *, cudaGraph_t *, const cudaGraphNode_t **,
                                     const cudaGraphEdgeData **, size_t *) {
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) {
    *event = new CUevent_st;
    return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    Position position = end_of(stream);
    std::lock_guard guard(lock);
    event->position = position;
    return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
    return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
    return position_of(event).is_reached() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    synchronize(position_of(event));
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) {
    *milliseconds = 1;
    return cudaSuccess;
}

// The driver

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult *result) {
    if (result) *result = cudaDriverEntryPointSuccess;
    int (*unsupported)() = [] { return int(cudaErrorNotSupported); };
    *function = dlsym(RTLD_DEFAULT, name) ?: reinterpret_cast<void *>(unsupported);
    return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int gpu, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context() && context().gpu == gpu;
    return 0;
}

int cuCtxGetCurrent(void **current) {
    *current = &context();
    return 0;
}

// cuBLAS

int cublasCreate_v2(void **handle) {
    *handle = malloc(1);
    return 0;
}

int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void *, void *, void *, void *, void *, void *, void *, int,
                                   void *, int *found) {
    *found = 1;
    return 0;
}

}  // extern "C"
