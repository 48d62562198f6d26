package cuda

import (
	"fmt"
	"runtime"
	"unsafe"

	"golang.org/x/sync/errgroup"

	"aiter_go/gpu"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

// placeholder stands for aligned device memory of any size, in a job that is only looked at.
var placeholder = func() []byte {
	memory := make([]byte, 32)
	return memory[-uintptr(unsafe.Pointer(&memory[0]))%16:]
}()

func placeholderMatrix(dtype quant.DType, rows, cols int) quant.Matrix {
	return quant.NewMatrix(placeholder, dtype, rows, cols)
}

// rehearsal is a backend.Host on which nothing runs. It notes the plans and the kernels that calls would use.
type rehearsal struct {
	card      *plan.Card
	override  plan.Override
	invariant bool
	plans     []string
	kernels   map[kernel]bool
}

func (*rehearsal) Device() int                 { return 0 }
func (*rehearsal) Stream() uintptr             { return 0 }
func (*rehearsal) Threads() int                { return 1 }
func (*rehearsal) Scratch(int) ([]byte, error) { return placeholder, nil }
func (*rehearsal) Interrupted() bool           { return false }
func (r *rehearsal) BatchInvariant() bool      { return r.invariant }

// kernel is one variant of a family.
type kernel interface {
	source() gpu.Source
	load(*gpu.Device) error
}

type member[V comparable, P any] struct {
	family  *family[V, P]
	variant V
}

func (m member[V, P]) source() gpu.Source { return m.family.source(m.variant) }

func (m member[V, P]) load(device *gpu.Device) error {
	_, err := m.family.load(device, m.variant)
	return err
}

// load compiles the kernels in parallel.
func (r *rehearsal) load(device *gpu.Device) error {
	var group errgroup.Group
	group.SetLimit(runtime.GOMAXPROCS(0))
	for k := range r.kernels {
		group.Go(func() (err error) {
			defer func() { // the boundary only catches panics of its own goroutine
				if value := recover(); value != nil {
					err = fmt.Errorf("compiling a kernel panicked: %v", value)
				}
			}()
			return k.load(device)
		})
	}
	return group.Wait()
}
