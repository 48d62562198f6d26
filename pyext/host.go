package pyext

/*
#include "boundary.h"

static void *host_scratch(Host *host, size_t bytes) { return host->scratch(host, bytes); }
static int host_interrupted(Host *host) { return host->interrupted(host); }

extern void aiter_go_work(uintptr_t job, int member);
static void host_team(Host *host, int members, uintptr_t job) { host->team(host, members, aiter_go_work, job); }
*/
import "C"

import (
	"fmt"
	"runtime/cgo"
	"unsafe"

	"aiter_go/kernels/backend"
)

// cHost is a backend.Host over the C struct. Being one pointer, it fits in an interface without an allocation.
type cHost struct{ c *C.Host }

// hostAt returns the Host at an address, or nil for 0.
func hostAt(address uintptr) backend.Host {
	if address == 0 {
		return nil
	}
	return cHost{at[C.Host](address)}
}

func (h cHost) Device() int          { return int(h.c.device) }
func (h cHost) BatchInvariant() bool { return h.c.batch_invariant != 0 }
func (h cHost) Stream() uintptr      { return uintptr(h.c.stream) }
func (h cHost) Threads() int         { return max(int(h.c.threads), 1) }
func (h cHost) Interrupted() bool    { return C.host_interrupted(h.c) != 0 }

func (h cHost) HasTeam() bool { return h.c.team != nil }

func (h cHost) RunTeam(members int, work func(member int)) {
	job := cgo.NewHandle(work)
	defer job.Delete()
	C.host_team(h.c, C.int(members), C.uintptr_t(job))
}

func (h cHost) Scratch(bytes int) ([]byte, error) {
	if bytes == 0 {
		return nil, nil
	}
	memory := C.host_scratch(h.c, C.size_t(bytes))
	if memory == nil {
		return nil, fmt.Errorf("no memory for %d bytes of scratch", bytes)
	}
	return unsafe.Slice((*byte)(memory), bytes), nil
}
