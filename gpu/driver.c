#include "driver.h"

#include <stddef.h>
#include <string.h>

_Static_assert(sizeof(launch_attribute) == 72 && offsetof(launch_attribute, value) == 8, "CUlaunchAttribute");
_Static_assert(sizeof(launch_config) == 56 && offsetof(launch_config, stream) == 32, "CUlaunchConfig");
_Static_assert(offsetof(device_resource, sms) == 96, "CUdevResource");

enum {
    LAST_DEFAULT_STREAM = 2,  // NULL, CU_STREAM_LEGACY and CU_STREAM_PER_THREAD
    RESOURCE_SMS = 1,
    INVALID_CLUSTER_SIZE = 912,
    LAUNCH_CLUSTER_DIMENSION = 4,
    LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
    FUNCTION_STATIC_SHARED_BYTES = 1,
    FUNCTION_MAX_DYNAMIC_SHARED_BYTES = 8,
    FUNCTION_PREFERRED_SHARED_PERCENT = 9,
    FUNCTION_NON_PORTABLE_CLUSTER_SIZE_ALLOWED = 14,
    CAPTURE_MODE_RELAXED = 2,
    TENSOR_MAP_UINT32 = 2,
    TENSOR_MAP_PROMOTE_128_BYTES = 2,
};

// What must be undone before the thread goes back to its owner.
typedef struct {
    int pushed, relaxed, capture_mode;
} guard;

static int enter(const driver_api *api, uintptr_t context, guard *g) {
    uintptr_t current = 0;
    int status = api->current_context(&current);
    if (status || current == context) return status;
    status = api->push_context(context);
    g->pushed = !status;
    return status;
}

// A stream capture, on this thread or another, forbids calls that might synchronise unless the mode is relaxed.
static int enter_relaxed(const driver_api *api, uintptr_t context, guard *g) {
    int status = enter(api, context, g);
    if (status) return status;
    g->capture_mode = CAPTURE_MODE_RELAXED;
    status = api->exchange_capture_mode(&g->capture_mode);
    g->relaxed = !status;
    return status;
}

// Returns the first failure: the work's, else that of undoing.
static int leave(const driver_api *api, guard *g, int status) {
    uintptr_t popped;
    int mode_status = g->relaxed ? api->exchange_capture_mode(&g->capture_mode) : 0;
    int pop_status = g->pushed ? api->pop_context(&popped) : 0;
    return status ? status : mode_status ? mode_status : pop_status;
}

static launch_config configure(gpu_kernel kernel, gpu_shape shape, launch_attribute attributes[2]) {
    unsigned count = 0;
    if (shape.cluster) {
        attributes[count++] = (launch_attribute){.id = LAUNCH_CLUSTER_DIMENSION, .value.words = {shape.cluster, 1, 1}};
    }
    if (shape.dependent) {
        attributes[count++] = (launch_attribute){.id = LAUNCH_PROGRAMMATIC_STREAM_SERIALIZATION, .value.words = {1}};
    }
    return (launch_config){
        .grid = {shape.grid[0], shape.grid[1], shape.grid[2]},
        .block = {shape.threads, 1, 1},
        .shared_bytes = shape.shared_bytes,
        .stream = shape.stream,
        .attributes = count ? attributes : NULL,
        .attribute_count = count,
    };
}

int gpu_start(const driver_api *api, int *version, int *device_count) {
    int status = api->init(0);
    if (!status) status = api->version(version);
    return status ? status : api->device_count(device_count);
}

void gpu_describe_error(const driver_api *api, int status, const char **name, const char **text) {
    if (api->error_name(status, name) || api->error_text(status, text)) *name = *text = NULL;
}

int gpu_find_device(const driver_api *api, int ordinal, int *device, char *name, int name_size) {
    int status = api->device(device, ordinal);
    return status ? status : api->device_name(name, name_size, *device);
}

int gpu_device_attribute(const driver_api *api, int device, int attribute, int *value) {
    return api->device_attribute(value, attribute, device);
}

int gpu_retain_context(const driver_api *api, int device, uintptr_t *context) {
    return api->retain_context(context, device);
}

// Of the primary context, only the handle is filled in.
int gpu_find_context(const driver_api *api, uintptr_t stream, uintptr_t primary, gpu_context *context) {
    // Early drivers with green contexts do not name that of a stream. If the stream is bad, the launch says so.
    if (stream <= LAST_DEFAULT_STREAM || api->stream_context(stream, &context->handle)) {
        int status = api->current_context(&context->handle);
        if (status) return status;
    }
    if (!context->handle) context->handle = primary;
    if (context->handle == primary) return 0;

    device_resource resource = {0};
    if (api->context_resource && !api->context_resource(context->handle, &resource, RESOURCE_SMS)) {
        context->sms = resource.sms;
    }
    return api->context_id(context->handle, &context->id);
}

int gpu_context_device(const driver_api *api, uintptr_t context, int *device) {
    guard g = {0};
    int status = enter(api, context, &g);
    if (!status) status = api->context_device(device);
    return leave(api, &g, status);
}

int gpu_load(const driver_api *api, gpu_kernel *kernel, const char *cubin, const char *entry, int has_clusters) {
    guard g = {0};
    uintptr_t module = 0;
    int status = enter_relaxed(api, kernel->context, &g);
    if (!status) status = api->load_module(&module, cubin);
    if (status) return leave(api, &g, status);

    status = api->module_function(&kernel->function, module, entry);
    if (!status && kernel->shared_bytes) {
        int declared = 0;
        status = api->function_attribute(&declared, FUNCTION_STATIC_SHARED_BYTES, kernel->function);
        kernel->shared_bytes -= declared;
        if (!status) {
            status = api->set_function_attribute(kernel->function, FUNCTION_MAX_DYNAMIC_SHARED_BYTES, kernel->shared_bytes);
        }
        if (!status) status = api->set_function_attribute(kernel->function, FUNCTION_PREFERRED_SHARED_PERCENT, 100);
    }
    // Permits clusters of 16. A card that refuses still runs smaller ones, so the status does not matter.
    if (!status && has_clusters) {
        api->set_function_attribute(kernel->function, FUNCTION_NON_PORTABLE_CLUSTER_SIZE_ALLOWED, 1);
    }
    if (status) api->unload_module(module);
    return leave(api, &g, status);
}

int gpu_launch(const driver_api *api, gpu_kernel kernel, gpu_shape shape, char *parameters) {
    launch_attribute attributes[2];
    launch_config config = configure(kernel, shape, attributes);
    void *arguments[] = {parameters};
    guard g = {0};
    int status = enter(api, kernel.context, &g);
    if (!status) status = api->launch(&config, kernel.function, arguments, NULL);
    return leave(api, &g, status);
}

int gpu_max_clusters(const driver_api *api, gpu_kernel kernel, gpu_shape shape, int *count) {
    launch_attribute attributes[2];
    launch_config config = configure(kernel, shape, attributes);
    guard g = {0};
    int status = enter_relaxed(api, kernel.context, &g);
    if (!status) status = api->max_clusters(count, kernel.function, &config);
    if (status == INVALID_CLUSTER_SIZE) status = *count = 0;
    return leave(api, &g, status);
}

int gpu_map_tensor(const driver_api *api, uintptr_t context, gpu_tensor t, char *map) {
    _Alignas(128) char aligned[128] = {0};
    unsigned steps[] = {1, 1, 1, 1, 1};
    guard g = {0};
    int status = enter(api, context, &g);
    if (!status) {
        status = api->encode_tensor_map(aligned, TENSOR_MAP_UINT32, t.rank, t.address, t.sizes, t.stride_bytes, t.box,
                                        steps, 0, t.swizzle, TENSOR_MAP_PROMOTE_128_BYTES, 0);
    }
    memcpy(map, aligned, sizeof aligned);
    return leave(api, &g, status);
}
