package gpu

/*
#cgo noescape gpu_find_context
#cgo nocallback gpu_find_context
#include "driver.h"
*/
import "C"

import (
	"fmt"
	"sync"
)

// OpenFor returns the card with this ordinal as the work of a stream sees it. That is in the stream's context or, for
// a default stream, in the calling thread's current one; if that is none or another card's, in the primary context.
// OpenFor allocates only for a context that it has not met.
func OpenFor(ordinal int, stream uintptr) (*Device, error) {
	whole, err := Open(ordinal)
	if err != nil {
		return nil, err
	}
	var context C.gpu_context
	status := C.gpu_find_context(whole.driver.api, C.uintptr_t(stream), whole.context, &context)
	if status != 0 {
		return nil, fmt.Errorf("cannot find the context of a stream on cuda:%d: %w", ordinal, whole.driver.failure(status))
	}
	if context.handle == whole.context {
		return whole, nil
	}
	return whole.in(context)
}

// contexts holds what OpenFor has answered for contexts other than the primary one. A destroyed context's handle may
// come back as another's, so the key holds more than that.
type contexts struct {
	sync.RWMutex
	devices map[C.gpu_context]*Device
}

func (d *Device) in(context C.gpu_context) (*Device, error) {
	d.others.RLock()
	device := d.others.devices[context]
	d.others.RUnlock()
	if device != nil {
		return device, nil
	}

	d.others.Lock()
	defer d.others.Unlock()
	if device = d.others.devices[context]; device != nil {
		return device, nil
	}
	var owner C.int
	if status := C.gpu_context_device(d.driver.api, context.handle, &owner); status != 0 {
		return nil, fmt.Errorf("cannot use a stream's context on cuda:%d: %w", d.Ordinal, d.driver.failure(status))
	}
	device = d
	if owner == d.handle {
		device = new(*d)
		device.context = context.handle
		if context.sms > 0 {
			device.SMs = min(d.SMs, int(context.sms))
		}
	}
	d.others.devices[context] = device
	return device, nil
}
