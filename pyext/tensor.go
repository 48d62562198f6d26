package pyext

// #include "dlpack.h"
import "C"

import (
	"fmt"
	"unsafe"

	"aiter_go/kernels"
)

// at returns the C object at an address.
func at[T any](address uintptr) *T { return *(**T)(unsafe.Pointer(&address)) }

// tensor views the DLTensor at an address, or returns an absent tensor for 0.
func tensor(address uintptr) (t kernels.Tensor) {
	if address != 0 {
		View(&t, address)
	}
	return t
}

// View makes an absent tensor a view of the DLTensor at an address.
func View(t *kernels.Tensor, address uintptr) {
	source := at[C.DLTensor](address)
	t.DType, t.Device = dtypeOf(source.dtype), deviceOf(source.device)
	t.Shape = unsafe.Slice((*int)(unsafe.Pointer(source.shape)), source.ndim)
	t.Strides = unsafe.Slice((*int)(unsafe.Pointer(source.strides)), source.ndim)
	if source.data != nil {
		t.Data = unsafe.Add(source.data, source.byte_offset)
	}
}

func deviceOf(device C.DLDevice) kernels.Device {
	switch device.device_type {
	case C.DL_CPU:
		return kernels.Device{Kind: kernels.CPU}
	case C.DL_CUDA:
		return kernels.Device{Kind: kernels.CUDA, Index: int(device.device_id)}
	case C.DL_ROCM:
		return kernels.Device{Kind: "ROCm"}
	case C.DL_METAL:
		return kernels.Device{Kind: "mps"}
	case C.DL_ONE_API:
		return kernels.Device{Kind: "xpu"}
	default:
		return kernels.Device{Kind: fmt.Sprintf("type %d of DLPack", device.device_type)}
	}
}

func dtypeOf(dtype C.DLDataType) *kernels.DType {
	type key struct{ code, bits, lanes int }
	switch (key{int(dtype.code), int(dtype.bits), int(dtype.lanes)}) {
	case key{C.DL_UINT, 8, 1}:
		return kernels.U8
	case key{C.DL_BFLOAT, 16, 1}:
		return kernels.BF16
	case key{C.DL_E2M1FN, 4, 2}:
		return kernels.FP4x2
	case key{C.DL_E8M0FNU, 8, 1}:
		return kernels.E8M0
	case key{C.DL_E4M3FN, 8, 1}:
		return kernels.E4M3
	case key{C.DL_FLOAT, 16, 1}:
		return kernels.F16
	case key{C.DL_FLOAT, 32, 1}:
		return kernels.F32
	case key{C.DL_INT, 32, 1}:
		return kernels.I32
	case key{C.DL_INT, 64, 1}:
		return kernels.I64
	}
	name := fmt.Sprintf("%d of DLPack", dtype.code)
	if family, ok := sizedNames[dtype.code]; ok {
		name = fmt.Sprint(family, dtype.bits)
	} else if fixed, ok := fixedNames[dtype.code]; ok {
		name = fixed
	}
	return &kernels.DType{Name: name, Bytes: (int(dtype.bits)*int(dtype.lanes) + 7) / 8}
}

var (
	sizedNames = map[C.uint8_t]string{C.DL_INT: "int", C.DL_UINT: "uint", C.DL_FLOAT: "float", C.DL_COMPLEX: "complex"}
	fixedNames = map[C.uint8_t]string{
		C.DL_BOOL: "bool", C.DL_E4M3FNUZ: "float8_e4m3fnuz", C.DL_E5M2: "float8_e5m2", C.DL_E5M2FNUZ: "float8_e5m2fnuz",
	}
)
