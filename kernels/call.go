// Package kernels holds the operators. Each checks its arguments, translates them into a job of package quant and
// gives that to the back end of the tensors' device. Every check comes before anything is launched or written.
//
// An operator takes its arguments and results in one struct, which it may change. Package pyext fills the fields by
// name. The caller allocates the results. A call without them, or without a Host, only checks its arguments.
package kernels

import (
	"sync"

	"aiter_go/kernels/backend"
	"aiter_go/kernels/cpu"
	"aiter_go/kernels/cuda"
	"aiter_go/quant"
)

// maxTensors is the most tensors that an operator takes, results included.
const maxTensors = 17

// call is the state of one operator. A job that is passed to a back end escapes to the heap, so calls are pooled,
// and hold the jobs of the operators that a model runs for every token.
type call struct {
	host    backend.Host
	backend backend.Backend

	tensors       [maxTensors]*Tensor
	count, inputs int
	missing       bool // a result that the operator needs is absent

	gemm     quant.Gemm
	norm     quant.NormQuantize
	gated    quant.GatedQuantize
	quantize quant.Quantize
	outShape [3]int // the part of a longer out that is written
}

var calls = sync.Pool{New: func() any { return new(call) }}

// begin starts an operator, which must defer end.
func begin(host backend.Host) *call {
	c := calls.Get().(*call)
	c.host = host
	return c
}

// end turns an early stop into the operator's error.
func (c *call) end(err *error) {
	*c = call{}
	calls.Put(c)
	switch reason := recover().(type) {
	case nil:
	case stop:
		*err = reason.err
	default:
		panic(reason)
	}
}

// input admits an argument under the name that the caller knows it by. Inputs come before results.
func (c *call) input(word string, t *Tensor) *Tensor { return c.inputOf(word, 0, t) }

// inputOf takes the name from a list.
func (c *call) inputOf(names string, index int, t *Tensor) *Tensor {
	c.inputs++
	return c.admit(name{names, index}, t)
}

// inputsOf takes names that follow each other in a list.
func (c *call) inputsOf(names string, first int, tensors ...*Tensor) {
	for i, t := range tensors {
		c.inputOf(names, first+i, t)
	}
}

// result admits a tensor that the operator writes.
func (c *call) result(word string, t *Tensor) *Tensor { return c.resultOf(word, 0, t) }

func (c *call) resultOf(names string, index int, t *Tensor) *Tensor {
	c.missing = c.missing || !t.present()
	return c.admit(name{names, index}, t)
}

func (c *call) optionalResult(word string, t *Tensor) *Tensor { return c.admit(name{word, 0}, t) }

func (c *call) admit(name name, t *Tensor) *Tensor {
	c.tensors[c.count] = t
	c.count++
	t.name = name
	if !t.present() {
		return t
	}
	if kind := t.Device.Kind; kind != CPU && kind != CUDA {
		refuse("%v is on device %v, which aiter_go does not support: expected the CPU or an NVIDIA GPU", name, t.Device)
	}
	if first := c.tensors[0]; first.present() && t.Device != first.Device {
		refuse("%v is on device %v, expected %v like %v", name, t.Device, first.Device, first.name)
	}
	for _, size := range t.Shape {
		if size < 0 || size >= sizeLimit {
			t.refuseShape("every dimension below 2^31")
		}
	}
	return t
}

// BackendChooser is a Host that takes the jobs itself, in place of the device's back end: to look at them, say.
type BackendChooser interface{ Backend() backend.Backend }

// ready makes the checks that look at addresses, and reports whether the operator is to run.
func (c *call) ready() bool {
	if c.host == nil || c.missing {
		return false
	}
	tensors := c.tensors[:c.count]
	for i := range tensors {
		tensors[i].needMemory()
	}
	for i := c.inputs; i < len(tensors); i++ {
		tensors[i].needApartFrom(tensors[:i])
	}
	if chooser, ok := c.host.(BackendChooser); ok {
		c.backend = chooser.Backend()
	} else if tensors[0].Device.Kind == CUDA {
		c.backend = cuda.Backend{}
	} else {
		c.backend = cpu.Backend{}
	}
	return true
}

// view returns an input as a matrix, or a copy of it in scratch if its leading axes do not merge.
func (c *call) view(t *Tensor) (m quant.Matrix) {
	c.viewIn(&m, t)
	return m
}

// viewIn saves the products 0.2 us of copying. It leaves m alone if t is absent.
func (c *call) viewIn(m *quant.Matrix, t *Tensor) {
	if t.present() && !t.asMatrix(m) {
		packed := c.gather(t)
		packed.asMatrix(m)
	}
}

func (c *call) scratchLike(t *Tensor) Tensor {
	data, err := c.host.Scratch(product(t.Shape) * t.DType.Bytes)
	must(err)
	return t.packedLike(data)
}

func (c *call) gather(t *Tensor) Tensor {
	packed := c.scratchLike(t)
	c.assign(&packed, t)
	return packed
}
