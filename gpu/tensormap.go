package gpu

/*
#cgo noescape gpu_map_tensor
#cgo nocallback gpu_map_tensor
#include "driver.h"
*/
import "C"

import (
	"fmt"
	"math/bits"
	"unsafe"
)

// TensorMap describes a tensor to Hopper's tensor memory accelerator. A kernel's parameter must hold it at a multiple
// of 64 bytes.
type TensorMap [128]byte

// Axis is one of a Tensor's. Its stride is a multiple of 16 below 2^40, and a box spans up to 256 along it.
type Axis struct{ Size, StrideBytes, Box int }

// Tensor is made of contiguous rows, and is copied a box at a time. Kernels count along a row in words of 4 bytes.
type Tensor struct {
	Address            uintptr // a multiple of 16
	RowBytes, BoxBytes int
	Axes               [4]Axis // from the inside out, as shared memory holds a box; unused ones are zero
	// Swizzled spreads a box whose BoxBytes are 32, 64 or 128 over the banks of shared memory: the number of each
	// piece of 16 bytes in a row is XORed with the address over 128.
	Swizzled bool
}

// MapTensor fills a map. It needs sm_90, and does not allocate.
func (d *Device) MapTensor(t Tensor, out *TensorMap) error {
	tensor := C.gpu_tensor{address: C.uintptr_t(t.Address), rank: 1}
	tensor.sizes[0], tensor.box[0] = C.uint64_t(t.RowBytes/4), C.uint(t.BoxBytes/4)
	for i, axis := range t.Axes {
		if axis.Size > 0 {
			tensor.sizes[i+1], tensor.box[i+1] = C.uint64_t(axis.Size), C.uint(axis.Box)
			tensor.stride_bytes[i], tensor.rank = C.uint64_t(axis.StrideBytes), C.uint(i+2)
		}
	}
	if t.Swizzled {
		tensor.swizzle = C.uint(bits.Len(uint(t.BoxBytes / 32)))
	}
	if status := C.gpu_map_tensor(d.driver.api, d.context, tensor, (*C.char)(unsafe.Pointer(out))); status != 0 {
		return fmt.Errorf("cannot map %+v on cuda:%d: %w", t, d.Ordinal, d.driver.failure(status))
	}
	return nil
}
