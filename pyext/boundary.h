// What the Python module and the Go library say to each other.
#ifndef AITER_GO_BOUNDARY_H
#define AITER_GO_BOUNDARY_H

#include <stddef.h>

#include "dlpack.h"

typedef void (*Work)(uintptr_t job, int member);

// Host is backend.Host, and backend.Team.
typedef struct Host {
  int device, batch_invariant, threads;
  uintptr_t stream;
  void *(*scratch)(struct Host *self, size_t bytes);  // NULL when there is no memory
  int (*interrupted)(struct Host *self);
  void (*team)(struct Host *self, int members, Work work, uintptr_t job);  // NULL when there is none
} Host;

typedef struct {
  const char *bytes;
  size_t length;
} Text;

enum { ARG_NONE, ARG_TENSOR, ARG_INTEGER, ARG_REAL, ARG_TEXT, ARG_OTHER };

typedef struct {
  int kind;
  int64_t integer;
  double real;
  Text text;
  DLTensor tensor;
} Arg;

enum { CALL_DONE, CALL_TYPE_ERROR, CALL_VALUE_ERROR, CALL_FAILED };

typedef struct {
  Text name;
  Host *host;  // NULL asks only for the checks
  Arg *args;
  int count;

  int status;
  char *reply;  // the operator's text or its error, if any, for the caller to free
} Call;

#endif
