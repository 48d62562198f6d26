// Loads the Go library at the first call, and again in a forked child.
//
// A fork keeps none of Go's threads, so the parent's runtime hangs in the child. Nor can it be unloaded or restarted.
// The child therefore loads a copy of the file, which to the dynamic loader is another library.
#include "module.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/sendfile.h>
#include <sys/syscall.h>
#include <unistd.h>

static Entry entry;
static int loads;  // by this process and its ancestors

static void forget_entry(void) { entry = NULL; }

// Returns a descriptor of a file in memory, or -1 with errno set.
static int copy_to_memory(const char *path) {
  int source = open(path, O_RDONLY | O_CLOEXEC);
  if (source < 0) return -1;
  // glibc has had a wrapper only since 2.27. The flag is MFD_CLOEXEC.
  int copy = (int)syscall(SYS_memfd_create, "libaiter_go", 1);
  ssize_t sent = copy < 0 ? -1 : 1;
  while (sent > 0 || (copy >= 0 && sent < 0 && errno == EINTR)) sent = sendfile(copy, source, NULL, 1 << 30);
  int reason = errno;
  close(source);
  if (sent < 0 && copy >= 0) close(copy);
  errno = reason;
  return sent < 0 ? -1 : copy;
}

static void *open_library(const char *path) {
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) PyErr_Format(PyExc_ImportError, "aiter_go cannot load its Go library: %s", dlerror());
  return library;
}

static void *open_copy(const char *path) {
  int copy = copy_to_memory(path);
  if (copy < 0) return PyErr_SetFromErrnoWithFilename(PyExc_OSError, path);
  // The loader knows a library by its name, and an ancestor's copy may have had this descriptor's number.
  // So each generation spells the path with one more slash.
  char name[PATH_MAX];
  int slashes = loads % (PATH_MAX - 64);
  memset(name, '/', slashes);
  snprintf(name + slashes, sizeof name - slashes, "/proc/self/fd/%d", copy);
  void *library = open_library(name);
  close(copy);
  return library;
}

static Text text_of(const char *bytes) { return (Text){bytes, strlen(bytes)}; }

// The GIL is held throughout, so no other thread loads, calls or forks half-way.
Entry library_entry(void) {
  if (entry) return entry;
  const char *path = PyBytes_AsString(settings.library_path);
  struct rlimit open_files;
  getrlimit(RLIMIT_NOFILE, &open_files);
  void *library = loads ? open_copy(path) : open_library(path);
  if (!library) return NULL;
  if (loads++ == 0) pthread_atfork(NULL, NULL, forget_entry);
  entry = (Entry)dlsym(library, "aiter_go_call");
  if (!entry) {
    PyErr_Format(PyExc_ImportError, "%s is not aiter_go's library: %s", path, dlerror());
    return NULL;
  }
  Arg dirs = {.kind = ARG_TEXT, .text = text_of(PyBytes_AsString(settings.library_dirs))};
  Call call = {.name = text_of("set_library_dirs"), .args = &dirs, .count = 1};
  entry(&call);
  free(call.reply);
  // Go's runtime raises the limit as it starts, which the first call waits for. Children would inherit that.
  setrlimit(RLIMIT_NOFILE, &open_files);
  return entry;
}
