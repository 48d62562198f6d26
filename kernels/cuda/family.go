package cuda

import (
	"embed"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"sync"
	"unsafe"

	"aiter_go/gpu"
	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

//go:embed *.cu *.cuh
var files embed.FS

var headers = sync.OnceValue(func() map[string]string {
	texts := map[string]string{}
	entries, _ := files.ReadDir(".") // embedded files always read
	for _, entry := range entries {
		text, _ := files.ReadFile(entry.Name())
		texts[entry.Name()] = string(text)
	}
	return texts
})

// family is the kernel `name` of the file name.cu. Each value of the struct V is a variant of it, compiled when it
// is first needed: a field such as rowWarps becomes the constant ROW_WARPS.
type family[V comparable] struct {
	name string
	// takesSharedMemory is also for a kernel that must overlap with one which does: an SM changes its split between
	// L1 and shared memory only when it is idle.
	takesSharedMemory bool
	loaded            memo[loadedKey[V], *gpu.Kernel]
}

type loadedKey[V comparable] struct {
	device  *gpu.Device
	variant V
}

var wordStart = regexp.MustCompile(`([a-z])([A-Z])`)

func writeConstants(text *strings.Builder, prefix string, variant reflect.Value) {
	for field, value := range variant.Fields() {
		name := prefix + strings.ToUpper(wordStart.ReplaceAllString(field.Name, "${1}_$2"))
		switch {
		case field.Anonymous:
			writeConstants(text, prefix, value)
		case value.Kind() == reflect.Struct:
			writeConstants(text, name+"_", value)
		case value.Kind() == reflect.Bool:
			fmt.Fprintf(text, "[[maybe_unused]] constexpr bool %s = %t;\n", name, value.Bool())
		default:
			fmt.Fprintf(text, "[[maybe_unused]] constexpr int %s = %d;\n", name, value.Int())
		}
	}
}

func (f *family[V]) source(variant V) gpu.Source {
	var text strings.Builder
	writeConstants(&text, "", reflect.ValueOf(variant))
	if v, ok := any(variant).(interface{ macros() string }); ok {
		text.WriteString(v.macros())
	}
	fmt.Fprintf(&text, "#include \"%s.cu\"\n", f.name)
	return gpu.Source{Name: f.name, Text: text.String(), Headers: headers()}
}

func (f *family[V]) load(device *gpu.Device, variant V) (*gpu.Kernel, error) {
	return f.loaded.get(loadedKey[V]{device, variant}, func() (*gpu.Kernel, error) {
		sharedBytes := 0
		if f.takesSharedMemory {
			sharedBytes = device.SharedBytesPerBlock
		}
		return device.Load(f.source(variant), f.name, sharedBytes)
	})
}

// run launches a variant on the host's stream. Params must mirror the kernel's one argument.
func run[V comparable, P any](host backend.Host, f *family[V], variant V, launch gpu.Launch, params *P) error {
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
