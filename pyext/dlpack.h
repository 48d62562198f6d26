// The part of DLPack 1.3 that aiter_go uses. A test compares it with the header that torch ships.
#ifndef AITER_GO_DLPACK_H
#define AITER_GO_DLPACK_H

#include <stdint.h>

enum { DL_MAJOR_VERSION = 1 };
enum { DL_CPU = 1, DL_CUDA = 2, DL_METAL = 8, DL_ROCM = 10, DL_ONE_API = 14 };
enum {
  DL_INT = 0,
  DL_UINT = 1,
  DL_FLOAT = 2,
  DL_BFLOAT = 4,
  DL_COMPLEX = 5,
  DL_BOOL = 6,
  DL_E4M3FN = 10,
  DL_E4M3FNUZ = 11,
  DL_E5M2 = 12,
  DL_E5M2FNUZ = 13,
  DL_E8M0FNU = 14,
  DL_E2M1FN = 17,
};

typedef struct {
  uint32_t major, minor;
} DLVersion;

typedef struct {
  int32_t device_type, device_id;
} DLDevice;

typedef struct {
  uint8_t code, bits;
  uint16_t lanes;
} DLDataType;

typedef struct {
  void *data;
  DLDevice device;
  int32_t ndim;
  DLDataType dtype;
  int64_t *shape, *strides;
  uint64_t byte_offset;
} DLTensor;

typedef struct DLManagedTensorVersioned {
  DLVersion version;
  void *manager_ctx;
  void (*deleter)(struct DLManagedTensorVersioned *self);
  uint64_t flags;
  DLTensor dl_tensor;
} DLManagedTensorVersioned;

typedef struct {
  struct {
    DLVersion version;
    void *prev_api;
  } header;
  int (*managed_tensor_allocator)(DLTensor *prototype, DLManagedTensorVersioned **out, void *context,
                                  void (*set_error)(void *context, const char *kind, const char *message));
  void *managed_tensor_from_py_object_no_sync, *managed_tensor_to_py_object_no_sync;
  int (*dltensor_from_py_object_no_sync)(void *object, DLTensor *out);
  int (*current_work_stream)(int32_t device_type, int32_t device_id, void **out);
} DLPackExchangeAPI;

#endif
