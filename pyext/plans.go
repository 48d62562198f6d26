package pyext

import (
	"encoding/json"
	"strconv"
	"strings"
	"unsafe"

	"aiter_go/kernels"
	"aiter_go/kernels/cuda"
)

func parseLayer(text string) (*cuda.Layer, error) {
	var layer cuda.Layer
	return &layer, json.Unmarshal([]byte(text), &layer)
}

// DescribePlan says how a layer, which is a cuda.Layer as JSON, would run m rows of activations on a device.
func DescribePlan(device int, text string, m int) (string, error) {
	layer, err := parseLayer(text)
	if err != nil {
		return "", err
	}
	return layer.Describe(device, m)
}

// Precompile loads a layer's kernels for 1 to mostM rows, and returns their number in decimal.
func Precompile(device int, text string, mostM int) (string, error) {
	layer, err := parseLayer(text)
	if err != nil {
		return "", err
	}
	count, err := layer.Precompile(device, mostM)
	return strconv.Itoa(count), err
}

// ForcePlan overrules the planner, for tests and tuning: see cuda.Force.
func ForcePlan(text string) error {
	if err := cuda.Force(text); err != nil {
		return kernels.ValueError(err.Error())
	}
	return nil
}

// Tilings lists what ForcePlan takes, a line each.
func Tilings() (string, error) { return strings.Join(cuda.Tilings(), "\n"), nil }

// Read launches a kernel that only reads two contiguous, aligned CUDA tensors of bytes. The second may be absent.
func Read(host, first, second uintptr) error {
	var regions [2][]byte
	for i, address := range []uintptr{first, second} {
		if address == 0 {
			continue
		}
		t := tensor(address)
		if t.Device != tensor(first).Device || t.Device.Kind != kernels.CUDA || t.DType != kernels.U8 ||
			len(t.Shape) != 1 || t.Strides[0] != 1 || uintptr(t.Data)%16 != 0 {
			return kernels.ValueError("read takes flat, aligned uint8 tensors on one CUDA device")
		}
		regions[i] = unsafe.Slice((*byte)(t.Data), t.Shape[0])
	}
	return cuda.Read(hostAt(host), regions[0], regions[1])
}
