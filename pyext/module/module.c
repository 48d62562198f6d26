// The functions of aiter_go._boundary, which _boundary.pyi documents.
#include "module.h"

Settings settings;

static PyObject *requires_grad_name, *is_neg_name;

enum { MAX_ARGS = 32, MAX_SIZES = 1024 };

// Frame holds a call with its own copy of every shape: another thread may change a tensor's once the GIL is released.
typedef struct {
  Call call;
  Arg args[MAX_ARGS];
  int64_t sizes[MAX_SIZES];
  int size_count;
} Frame;

static int read_text(PyObject *object, Text *text) {
  Py_ssize_t length = 0;
  text->bytes = PyUnicode_AsUTF8AndSize(object, &length);
  text->length = (size_t)length;
  return text->bytes ? 0 : -1;
}

static int begin(Frame *frame, PyObject *name) {
  frame->call = (Call){.args = frame->args};
  frame->size_count = 0;
  return read_text(name, &frame->call.name);
}

static int64_t *keep_sizes(Frame *frame, const int64_t *sizes, int count) {
  int64_t *kept = frame->sizes + frame->size_count;
  for (int i = 0; i < count; i++) kept[i] = sizes[i];
  frame->size_count += count;
  return kept;
}

static int read_tensor(Frame *frame, PyObject *object, DLTensor *tensor) {
  if (settings.exchange->dltensor_from_py_object_no_sync(object, tensor)) return -1;
  if (tensor->ndim > (MAX_SIZES - frame->size_count) / 2) {
    PyErr_Format(PyExc_ValueError, "a tensor has %d dimensions, expected at most 64", tensor->ndim);
    return -1;
  }
  tensor->shape = keep_sizes(frame, tensor->shape, tensor->ndim);
  tensor->strides = keep_sizes(frame, tensor->strides, tensor->ndim);
  return 0;
}

// Appends an argument and returns it, or NULL with an exception.
static const Arg *append(Frame *frame, PyObject *object) {
  if (frame->call.count == MAX_ARGS) {
    PyErr_SetString(PyExc_TypeError, "too many arguments");
    return NULL;
  }
  Arg *arg = &frame->args[frame->call.count++];
  if (object == Py_None) {
    arg->kind = ARG_NONE;
  } else if (PyLong_Check(object)) {
    int overflow;
    arg->kind = ARG_INTEGER;
    arg->integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow) arg->integer = overflow > 0 ? INT64_MAX : INT64_MIN;
  } else if (PyUnicode_Check(object)) {
    arg->kind = ARG_TEXT;
    if (read_text(object, &arg->text)) return NULL;
  } else if (PyFloat_CheckExact(object)) {
    arg->kind = ARG_REAL;
    arg->real = PyFloat_AsDouble(object);
  } else if (PyObject_TypeCheck(object, (PyTypeObject *)settings.tensor_type)) {
    arg->kind = ARG_TENSOR;
    if (read_tensor(frame, object, &arg->tensor)) return NULL;
  } else {
    arg->kind = ARG_OTHER;
  }
  return arg;
}

// A tuple stands for its items.
static int append_all(Frame *frame, PyObject *object) {
  if (!PyTuple_Check(object)) return append(frame, object) ? 0 : -1;
  for (Py_ssize_t i = 0, count = PyTuple_Size(object); i < count; i++) {
    if (!append(frame, PyTuple_GetItem(object, i))) return -1;
  }
  return 0;
}

static PyObject *run(PyObject *const *objects, Py_ssize_t count, int check_only) {
  Frame frame;
  if (count < 1) return PyErr_Format(PyExc_TypeError, "the operator's name is missing");
  if (begin(&frame, objects[0])) return NULL;
  for (Py_ssize_t i = 1; i < count; i++) {
    if (append_all(&frame, objects[i])) return NULL;
  }
  return host_run(&frame.call, check_only);
}

static PyObject *call(PyObject *module, PyObject *const *objects, Py_ssize_t count) { return run(objects, count, 0); }

static PyObject *check(PyObject *module, PyObject *const *objects, Py_ssize_t count) { return run(objects, count, 1); }

// Takes over the answer to a question. A question that fails counts as answered with yes.
static int yes(PyObject *answer) {
  int truth = !answer || (answer != Py_False && PyObject_IsTrue(answer));
  Py_XDECREF(answer);
  return truth;
}

// Appends an argument, and reports whether DLPack tells all there is to know about it.
static int append_plain(Frame *frame, PyObject *object, int grad_enabled) {
  PyObject *type = (PyObject *)Py_TYPE(object);
  int plain_tensor = type == settings.tensor_type || type == settings.parameter_type;
  if (!plain_tensor) {
    int scalar = object == Py_None || PyLong_Check(object) || PyUnicode_Check(object) || PyFloat_CheckExact(object);
    return (scalar || type == settings.dtype_type) && append(frame, object);
  }
  const Arg *arg = append(frame, object);  // fails for meta, sparse and nested tensors
  if (!arg) return 0;
  // Integers have no gradient, and torch negates lazily only the parts of complex numbers.
  int code = arg->tensor.dtype.code;
  if (code == DL_UINT || code == DL_INT) return 1;
  if (code == DL_COMPLEX || (grad_enabled && yes(PyObject_GetAttr(object, requires_grad_name)))) return 0;
  return (code != DL_FLOAT && code != DL_BFLOAT) || !yes(PyObject_CallMethodObjArgs(object, is_neg_name, NULL));
}

static int append_all_plain(Frame *frame, PyObject *args) {
  for (Py_ssize_t i = 0, count = PyTuple_Size(settings.observers); i < count; i++) {
    if (yes(PyObject_CallNoArgs(PyTuple_GetItem(settings.observers, i)))) return 0;
  }
  int grad_enabled = yes(PyObject_CallNoArgs(settings.is_grad_enabled));
  for (Py_ssize_t i = 0, count = PyTuple_Size(args); i < count; i++) {
    if (!append_plain(frame, PyTuple_GetItem(args, i), grad_enabled)) return 0;
  }
  return 1;
}

static PyObject *eager(PyObject *module, PyObject *const *objects, Py_ssize_t count) {
  Frame frame;
  if (count != 3 || !PyTuple_Check(objects[2])) return PyErr_Format(PyExc_TypeError, "expected name, allocate, args");
  if (begin(&frame, objects[0])) return NULL;
  if (!append_all_plain(&frame, objects[2])) {
    // The dispatcher will meet the same trouble and explain it. Ctrl-C, which an observer may have run into, is kept.
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError) && !PyErr_ExceptionMatches(PyExc_BufferError)) {
      return NULL;
    }
    PyErr_Clear();
    return Py_NewRef(Py_NotImplemented);
  }
  PyObject *results = PyObject_Call(objects[1], objects[2], NULL);
  PyObject *done = results && !append_all(&frame, results) ? host_run(&frame.call, 0) : NULL;
  if (!done) Py_CLEAR(results);
  Py_XDECREF(done);
  return results;
}

static PyObject *configure(PyObject *module, PyObject *args) {
  Settings given = {0};
  PyObject *capsule;
  if (!PyArg_ParseTuple(args, "SSOOOOOOO!O", &given.library_path, &given.library_dirs, &given.tensor_type,
                        &given.parameter_type, &given.dtype_type, &given.out_of_memory, &given.get_num_threads,
                        &given.is_grad_enabled, &PyTuple_Type, &given.observers, &capsule)) {
    return NULL;
  }
  given.exchange = PyCapsule_GetPointer(capsule, "dlpack_exchange_api");
  if (!given.exchange) return NULL;
  if (given.exchange->header.version.major != DL_MAJOR_VERSION) {
    return PyErr_Format(PyExc_ImportError, "this torch speaks DLPack %u, and aiter_go needs version %d",
                        given.exchange->header.version.major, DL_MAJOR_VERSION);
  }
  Py_INCREF(args);  // for ever: it owns the settings
  settings = given;
  team_find();
  Py_RETURN_NONE;
}

static PyObject *set_batch_invariant(PyObject *module, PyObject *on) {
  settings.batch_invariant = on == Py_True;
  Py_RETURN_NONE;
}

static PyMethodDef functions[] = {
    {"configure", configure, METH_VARARGS, NULL},
    {"call", (PyCFunction)(void *)call, METH_FASTCALL, NULL},
    {"check", (PyCFunction)(void *)check, METH_FASTCALL, NULL},
    {"eager", (PyCFunction)(void *)eager, METH_FASTCALL, NULL},
    {"set_batch_invariant", set_batch_invariant, METH_O, NULL},
    {NULL},
};

PyMODINIT_FUNC PyInit__boundary(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "aiter_go._boundary", .m_methods = functions};
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  is_neg_name = PyUnicode_InternFromString("is_neg");
  return requires_grad_name && is_neg_name ? PyModule_Create(&definition) : NULL;
}
