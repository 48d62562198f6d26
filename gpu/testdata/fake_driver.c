// A CUDA driver with three cards and no hardware. It is compiled against NVIDIA's cuda.h, so it also checks our
// declarations of the ABI. Every thread starts as a torch thread might: device 0 current, a global capture under way.
#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { DEVICES = 3 };
static const int capability[DEVICES] = {90, 86, 75};

struct CUctx_st { int device, sms, id; };
struct CUmod_st { CUcontext context; };
struct CUfunc_st { CUcontext context; unsigned shared_limit; };

static struct CUctx_st contexts[DEVICES] = {{0, 132, 1}, {1, 132, 2}, {2, 132, 3}};
static struct CUctx_st green;  // of device 0; every green context has this handle, as if each were the last one's heir
static const CUstream green_stream = (CUstream)0x600;
static __thread CUcontext stack[8] = {&contexts[0]};
static __thread int depth, pushes;
static __thread CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static int setting(const char *name) { return getenv(name) ? atoi(getenv(name)) : 0; }

static CUcontext green_context(void) {
    green = (struct CUctx_st){0, setting("FAKE_GREEN_SMS"), setting("FAKE_GREEN_ID")};
    return &green;
}

// FAKE_CURRENT stands for what the thread's owner has made current.
static CUcontext current(void) {
    const char *name = depth ? NULL : getenv("FAKE_CURRENT");
    return !name ? stack[depth] : strcmp(name, "green") ? NULL : green_context();
}

// A launch writes what it saw over its parameter.
typedef struct {
    int64_t device, sms, depth, pushes, capture_mode, grid[3], block[3], cluster[3], dependent, shared_bytes, stream;
} report;

CUresult cuInit(unsigned flags) { return getenv("FAKE_NO_DEVICE") ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = 13020, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = DEVICES, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int size, CUdevice d) { return snprintf(name, size, "Fake %d", d), CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice d) { return *context = &contexts[d], CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current(), CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = current()->device, CUDA_SUCCESS; }
CUresult cuCtxGetId(CUcontext context, unsigned long long *id) { return *id = context->id, CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { return pushes++, stack[++depth] = context, CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { return *context = stack[depth--], CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return free(module), CUDA_SUCCESS; }
CUresult cuGetErrorString(CUresult status, const char **text) { return *text = "fake failure", CUDA_SUCCESS; }

CUresult cuGetErrorName(CUresult status, const char **name) {
    *name = status == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE"
          : status == CUDA_ERROR_NOT_FOUND ? "CUDA_ERROR_NOT_FOUND" : NULL;
    return *name ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
    return *context = stream == green_stream ? green_context() : stream ? &contexts[0] : current(), CUDA_SUCCESS;
}

CUresult cuCtxGetDevResource(CUcontext context, CUdevResource *resource, CUdevResourceType type) {
    *resource = (CUdevResource){.type = type, .sm.smCount = context->sms};
    return type == CU_DEV_RESOURCE_TYPE_SM ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = capability[device] / 10; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = capability[device] % 10; break;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 132; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: *value = 232448; break;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: *value = 233472; break;
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: *value = device == 1 ? 0 : 2619000; break;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: *value = 5120; break;
    default: return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    CUstreamCaptureMode previous = capture_mode;
    capture_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
    if (capture_mode != CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (memcmp(image, "\177ELF", 4)) return CUDA_ERROR_INVALID_IMAGE;
    *module = malloc(sizeof **module);
    (*module)->context = current();
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
    if (strcmp(name, "kernel")) return CUDA_ERROR_NOT_FOUND;
    *function = malloc(sizeof **function);
    **function = (struct CUfunc_st){module->context, 48 << 10};
    return CUDA_SUCCESS;
}

enum { STATIC_SHARED_BYTES = 16 };

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
    if (attribute != CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES) abort();
    return *value = STATIC_SHARED_BYTES, CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
    if (value + STATIC_SHARED_BYTES > 227 << 10) return CUDA_ERROR_INVALID_VALUE;
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return function->shared_limit = value, CUDA_SUCCESS;
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
    if (attribute != CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED) abort();
    return CUDA_SUCCESS;
}

static CUresult observe(const CUlaunchConfig *c, CUfunction function, report *seen) {
    if (function->context != current()) return CUDA_ERROR_INVALID_HANDLE;
    if (c->sharedMemBytes > function->shared_limit || c->blockDimX > 1024) return CUDA_ERROR_INVALID_VALUE;
    *seen = (report){
        current()->device, current()->sms, depth, pushes, capture_mode, {c->gridDimX, c->gridDimY, c->gridDimZ},
        {c->blockDimX, c->blockDimY, c->blockDimZ}, .shared_bytes = c->sharedMemBytes, .stream = (int64_t)c->hStream,
    };
    for (const CUlaunchAttribute *a = c->attrs; a < c->attrs + c->numAttrs; a++) {
        if (a->id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
            seen->cluster[0] = a->value.clusterDim.x;
            seen->cluster[1] = a->value.clusterDim.y;
            seen->cluster[2] = a->value.clusterDim.z;
        } else if (a->id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) {
            seen->dependent = a->value.programmaticStreamSerializationAllowed;
        } else {
            return CUDA_ERROR_INVALID_VALUE;
        }
    }
    return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
    return extra ? CUDA_ERROR_INVALID_VALUE : observe(config, function, parameters[0]);
}

CUresult cuOccupancyMaxActiveClusters(int *count, CUfunction function, const CUlaunchConfig *config) {
    report seen;
    CUresult status = observe(config, function, &seen);
    if (status) return status;
    if (!seen.cluster[0] || seen.grid[0] % seen.cluster[0]) return CUDA_ERROR_INVALID_VALUE;
    if (seen.cluster[0] > seen.sms) return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    return *count = seen.sms / seen.cluster[0], CUDA_SUCCESS;
}

// The map holds what the call saw.
CUresult cuTensorMapEncodeTiled(CUtensorMap *map, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
    if ((uintptr_t)map % 64 || type != CU_TENSOR_MAP_DATA_TYPE_UINT32 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
        promotion != CU_TENSOR_MAP_L2_PROMOTION_L2_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    int swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_32B ? 32 : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64
                      : swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? 128 : 0;
    uint32_t seen[32] = {current()->device, (uintptr_t)address, swizzle_bytes}, *next = seen + 3;
    for (int i = 0; i < rank; i++) {
        if (steps[i] != 1 || box[i] > 256) return CUDA_ERROR_INVALID_VALUE;
        *next++ = sizes[i], *next++ = i ? strides[i - 1] : 4, *next++ = box[i];
    }
    return memcpy(map, seen, sizeof seen), CUDA_SUCCESS;
}
