// Runs CPU work on torch's OpenMP workers. They spin for milliseconds after each of torch's operators, so threads of
// our own would have to fight them for the cores.
//
// libgomp's workers do not survive a fork, and a child that waits for them hangs. So a thread that has used them for
// us dismisses them before it forks. Any other child may have lost workers of torch's, and does without.
#include "module.h"

#include <dlfcn.h>
#include <pthread.h>

static void (*gomp_parallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
static int (*omp_get_thread_num)(void), (*omp_pause_resource_all)(int kind);

static int usable;
static _Thread_local int used, dismissed;

static void before_fork(void) {
  enum { OMP_PAUSE_SOFT = 1 };
  dismissed = used && omp_pause_resource_all(OMP_PAUSE_SOFT) == 0;
}

static void in_child(void) { usable = usable && dismissed; }

// Whether this process is a fork that has not started another program, or may be one.
static int was_forked(void) {
  enum { PF_FORKNOEXEC = 0x40 };
  char line[256] = "";
  unsigned flags;
  FILE *file = fopen("/proc/self/stat", "re");
  if (!file) return 1;
  const char *after_name = fgets(line, sizeof line, file) ? strrchr(line, ')') : NULL;
  fclose(file);
  return !after_name || sscanf(after_name, ") %*c %*d %*d %*d %*d %*d %u", &flags) != 1 || flags & PF_FORKNOEXEC;
}

void team_find(void) {
  void *torch = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  if (!torch || dlsym(torch, "__kmpc_fork_call")) return;  // LLVM's and Intel's runtimes treat a fork in their own way
  gomp_parallel = dlsym(torch, "GOMP_parallel");
  omp_get_thread_num = dlsym(torch, "omp_get_thread_num");
  omp_pause_resource_all = dlsym(torch, "omp_pause_resource_all");
  usable = gomp_parallel && omp_get_thread_num && omp_pause_resource_all && !was_forked() &&
           pthread_atfork(before_fork, NULL, in_child) == 0;
}

typedef struct {
  int members;
  Work work;
  uintptr_t job;
} Task;

static void run_member(void *argument) {
  const Task *task = argument;
  int member = omp_get_thread_num();
  if (member < task->members) task->work(task->job, member);
}

// The team always has torch's size: libgomp ends the threads that a smaller one leaves out.
static void run_team(Host *host, int members, Work work, uintptr_t job) {
  used = 1;
  gomp_parallel(run_member, &(Task){members, work, job}, (unsigned)host->threads, 0);
}

void team_offer(Host *host) { host->team = usable ? run_team : NULL; }
