// The part of the CUDA driver's ABI that we use, and the call sequences that must stay on one OS thread.
#include <stdint.h>

typedef struct {
    int id;
    int padding;
    union {
        char bytes[64];
        unsigned words[3];
        void *alignment;
    } value;
} launch_attribute;  // CUlaunchAttribute

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    uintptr_t stream;
    launch_attribute *attributes;
    unsigned attribute_count;
} launch_config;  // CUlaunchConfig

typedef struct {
    int type;
    char padding[92];
    unsigned sms;
    uint64_t rest[19];  // more than any driver fills
} device_resource;  // CUdevResource

// Handles are integers here so that Go's collector and pointer checks leave them alone. Every function returns a CUresult.
typedef struct {
    int (*init)(unsigned flags);
    int (*version)(int *version);
    int (*error_name)(int status, const char **text);
    int (*error_text)(int status, const char **text);
    int (*device_count)(int *count);
    int (*device)(int *device, int ordinal);
    int (*device_name)(char *name, int size, int device);
    int (*device_attribute)(int *value, int attribute, int device);
    int (*retain_context)(uintptr_t *context, int device);
    int (*current_context)(uintptr_t *context);
    int (*stream_context)(uintptr_t stream, uintptr_t *context);
    int (*context_id)(uintptr_t context, unsigned long long *id);
    int (*context_device)(int *device);
    int (*context_resource)(uintptr_t context, device_resource *resource, int type);  // may be NULL
    int (*push_context)(uintptr_t context);
    int (*pop_context)(uintptr_t *context);
    int (*exchange_capture_mode)(int *mode);
    int (*load_module)(uintptr_t *module, const void *image);
    int (*unload_module)(uintptr_t module);
    int (*module_function)(uintptr_t *function, uintptr_t module, const char *name);
    int (*function_attribute)(int *value, int attribute, uintptr_t function);
    int (*set_function_attribute)(uintptr_t function, int attribute, int value);
    int (*launch)(const launch_config *config, uintptr_t function, void **parameters, void **extra);
    int (*max_clusters)(int *count, uintptr_t function, const launch_config *config);
    int (*encode_tensor_map)(void *map, int type, unsigned rank, uintptr_t address, const uint64_t *sizes,
                             const uint64_t *strides, const unsigned *box, const unsigned *steps, int interleave,
                             int swizzle, int promotion, int fill);
} driver_api;

typedef struct {
    uintptr_t handle;
    unsigned long long id, sms;  // sms is 0 if the driver does not tell
} gpu_context;

typedef struct {
    uintptr_t context, function;
    unsigned shared_bytes;
} gpu_kernel;

typedef struct {
    unsigned grid[3], threads, cluster, dependent;
    uintptr_t stream;
    unsigned shared_bytes;
} gpu_shape;

typedef struct {
    uintptr_t address;
    uint64_t sizes[5], stride_bytes[4];
    unsigned box[5], rank, swizzle;
} gpu_tensor;

int gpu_start(const driver_api *api, int *version, int *device_count);
void gpu_describe_error(const driver_api *api, int status, const char **name, const char **text);
int gpu_find_device(const driver_api *api, int ordinal, int *device, char *name, int name_size);
int gpu_device_attribute(const driver_api *api, int device, int attribute, int *value);
int gpu_retain_context(const driver_api *api, int device, uintptr_t *context);
int gpu_find_context(const driver_api *api, uintptr_t stream, uintptr_t primary, gpu_context *context);
int gpu_context_device(const driver_api *api, uintptr_t context, int *device);
int gpu_load(const driver_api *api, gpu_kernel *kernel, const char *cubin, const char *entry, int has_clusters);
int gpu_launch(const driver_api *api, gpu_kernel kernel, gpu_shape shape, char *parameters);
int gpu_max_clusters(const driver_api *api, gpu_kernel kernel, gpu_shape shape, int *count);
int gpu_map_tensor(const driver_api *api, uintptr_t context, gpu_tensor tensor, char *map);
