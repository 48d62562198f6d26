package cuda

import (
	"path"
	"reflect"
	"unsafe"

	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/kernels/cuda/memo"
	"aiter_go/quant"
)

// family is a kernel that is named as its file. Each value of the struct V is a variant of it, compiled when it is
// first needed, in which a field such as xAccess is the constant Variant::xAccess. P is the kernel's Params.
type family[V comparable, P any] struct {
	file string // in src, without ".cu"
	// takesSharedMemory is also for a kernel that must overlap with one which does: an SM changes its split between
	// L1 and shared memory only when it is idle.
	takesSharedMemory bool
	// shared holds constants of the kernel that Go has too.
	shared map[string]any
	loaded memo.Map[loadedKey[V], *gpu.Kernel]
}

type loadedKey[V comparable] struct {
	device  *gpu.Device
	variant V
}

func (f *family[V, P]) name() string { return path.Base(f.file) }

func (f *family[V, P]) source(variant V) gpu.Source {
	text := generate(f.file+".cu", variant, f.shared, reflect.TypeFor[P]())
	return gpu.Source{Name: f.name(), Text: text, Headers: headers()}
}

func (f *family[V, P]) load(device *gpu.Device, variant V) (*gpu.Kernel, error) {
	return f.loaded.Get(loadedKey[V]{device, variant}, func() (*gpu.Kernel, error) {
		sharedBytes := 0
		if f.takesSharedMemory {
			sharedBytes = device.SharedBytesPerBlock
		}
		return device.Load(f.source(variant), f.name(), sharedBytes)
	})
}

// run launches a variant on the host's stream.
func run[V comparable, P any](host backend.Host, f *family[V, P], variant V, launch gpu.Launch, params *P) error {
	if r, ok := host.(*rehearsal); ok {
		r.kernels[member[V, P]{f, variant}] = true
		return nil
	}
	device, err := gpu.OpenFor(host.Device(), host.Stream())
	if err != nil {
		return err
	}
	kernel, err := f.load(device, variant)
	if err != nil {
		return err
	}
	launch.Dependent, launch.Stream = true, host.Stream()
	return kernel.Launch(launch, unsafe.Pointer(params))
}

const ctaThreads = 256

func ctas(count, threads int) gpu.Launch { return gpu.Launch{Grid: [3]int{count}, Threads: threads} }

// threadEach has a thread for each item.
func threadEach(items int) gpu.Launch { return ctas(quant.CeilDiv(items, ctaThreads), ctaThreads) }

// looping is for kernels whose threads loop over the items.
func looping(items int) gpu.Launch { return threadEach(min(max(items, 1), ctaThreads<<16)) }
