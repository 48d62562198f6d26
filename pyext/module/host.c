// Gives Go what it asks of torch and Python during a call: the stream, scratch memory and signals.
#include "module.h"

typedef struct Scratch {
  DLManagedTensorVersioned *tensor;
  struct Scratch *next;
} Scratch;

typedef struct {
  Host host;  // first, so that a Host pointer leads here
  DLDevice device;
  PyThreadState *thread;
  Scratch *scratch;
  char *allocator_error;
} TorchHost;

static void keep_allocator_error(void *context, const char *kind, const char *message) {
  TorchHost *self = context;
  free(self->allocator_error);
  self->allocator_error = strdup(message);
}

// The memory goes back to torch when the call returns. On CUDA that is safe while kernels are still queued, because
// torch hands it out again only for later work on the same stream.
static void *allocate_scratch(Host *host, size_t bytes) {
  TorchHost *self = (TorchHost *)host;
  int64_t size = (int64_t)bytes;
  DLTensor prototype = {.device = self->device, .ndim = 1, .dtype = {DL_UINT, 8, 1}, .shape = &size};
  Scratch *scratch = malloc(sizeof *scratch);
  if (!scratch) return NULL;
  if (settings.exchange->managed_tensor_allocator(&prototype, &scratch->tensor, self, keep_allocator_error)) {
    free(scratch);
    return NULL;
  }
  scratch->next = self->scratch;
  self->scratch = scratch;
  return (char *)scratch->tensor->dl_tensor.data + scratch->tensor->dl_tensor.byte_offset;
}

static void free_scratch(TorchHost *self) {
  for (Scratch *scratch; (scratch = self->scratch); free(scratch)) {
    self->scratch = scratch->next;
    scratch->tensor->deleter(scratch->tensor);
  }
}

// The exception of a signal handler stays set until the call returns.
static int interrupted(Host *host) {
  TorchHost *self = (TorchHost *)host;
  PyEval_RestoreThread(self->thread);
  int raised = PyErr_Occurred() || PyErr_CheckSignals();
  self->thread = PyEval_SaveThread();
  return raised;
}

// The host is on the device of the first tensor. Returns -1 with an exception if torch refuses.
static int locate(TorchHost *self, const Call *call) {
  self->host.batch_invariant = settings.batch_invariant;
  for (int i = 0; i < call->count; i++) {
    if (call->args[i].kind == ARG_TENSOR) {
      self->device = call->args[i].tensor.device;
      break;
    }
  }
  if (self->device.device_type == DL_CUDA) {
    self->host.device = self->device.device_id;
    return settings.exchange->current_work_stream(DL_CUDA, self->device.device_id, (void **)&self->host.stream);
  }
  PyObject *threads = PyObject_CallNoArgs(settings.get_num_threads);
  if (!threads) return -1;
  self->host.threads = (int)PyLong_AsLong(threads);
  Py_DECREF(threads);
  team_offer(&self->host);
  return 0;
}

static PyObject *outcome(const TorchHost *self, const Call *call) {
  if (PyErr_Occurred()) return NULL;
  if (call->status == CALL_DONE && !call->reply) Py_RETURN_NONE;
  PyObject *type = call->status == CALL_TYPE_ERROR    ? PyExc_TypeError
                   : call->status == CALL_VALUE_ERROR ? PyExc_ValueError
                                                      : PyExc_RuntimeError;
  const char *message = call->reply;
  if (call->status == CALL_FAILED && self->allocator_error) {
    message = self->allocator_error;
    if (strstr(message, "out of memory")) type = settings.out_of_memory;
  }
  // Paths and compiler logs need not be UTF-8.
  PyObject *text = PyUnicode_DecodeUTF8(message, (Py_ssize_t)strlen(message), "replace");
  if (!text || call->status == CALL_DONE) return text;
  PyErr_SetObject(type, text);
  Py_DECREF(text);
  return NULL;
}

PyObject *host_run(Call *call, int check_only) {
  Entry entry = library_entry();
  TorchHost self = {.host = {.scratch = allocate_scratch, .interrupted = interrupted}, .device = {DL_CPU, 0}};
  if (!entry || (!check_only && locate(&self, call))) return NULL;
  call->host = check_only ? NULL : &self.host;

  self.thread = PyEval_SaveThread();
  entry(call);
  free_scratch(&self);
  PyEval_RestoreThread(self.thread);

  PyObject *result = outcome(&self, call);
  free(call->reply);
  free(self.allocator_error);
  return result;
}
