package pyext

/*
#include "boundary.h"

static void *host_scratch(Host *host, size_t bytes) { return host->scratch(host, bytes); }
static int host_interrupted(Host *host) { return host->interrupted(host); }
*/
import "C"

import (
	"fmt"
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

func (h cHost) Device() int       { return int(h.c.device) }
func (h cHost) Stream() uintptr   { return uintptr(h.c.stream) }
func (h cHost) Threads() int      { return max(int(h.c.threads), 1) }
func (h cHost) Interrupted() bool { return C.host_interrupted(h.c) != 0 }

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
