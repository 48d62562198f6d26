// The module aiter_go._boundary turns Python objects into boundary.h's Call, whatever the operator.
#ifndef AITER_GO_MODULE_H
#define AITER_GO_MODULE_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "../boundary.h"

// Settings is what _native.py hands over, once. It documents each of them.
typedef struct {
  PyObject *library_path, *library_dirs;
  PyObject *tensor_type, *parameter_type, *dtype_type, *out_of_memory;
  PyObject *get_num_threads, *is_grad_enabled, *observers;
  const DLPackExchangeAPI *exchange;
  int batch_invariant;  // changes: see _invariance.py
} Settings;

extern Settings settings;

typedef void (*Entry)(Call *call);

// library.c: returns the entry of a Go runtime that lives in this process, or NULL with an exception.
Entry library_entry(void);

// team.c: looks for torch's OpenMP runtime, once, and lets a CPU call use its threads where that is safe.
void team_find(void);
void team_offer(Host *host);

// host.c: runs a call without the GIL. Returns its reply or None, or NULL with an exception.
PyObject *host_run(Call *call, int check_only);

#endif
