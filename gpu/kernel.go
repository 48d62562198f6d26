package gpu

/*
#cgo noescape gpu_launch
#cgo nocallback gpu_launch
#include <stdlib.h>
#include "driver.h"
*/
import "C"

import (
	"fmt"
	"math"
	"unsafe"
)

// Kernel is a function loaded on a device. It stays loaded for the life of the process, as graphs may refer to it.
type Kernel struct {
	device *Device
	entry  string
	loaded C.gpu_kernel
}

// Load returns the extern "C" function entry of src, compiling it unless the disk cache has it. It may use sharedBytes
// of shared memory, static and dynamic together. If that is not 0, the kernel prefers shared memory to L1, so that
// such kernels can share an SM. Load may be called during stream capture and in parallel; the caller keeps the Kernel,
// since each call loads another copy.
func (d *Device) Load(src Source, entry string, sharedBytes int) (*Kernel, error) {
	if sharedBytes < 0 || sharedBytes > d.SharedBytesPerBlock {
		return nil, fmt.Errorf("%s asks for %d bytes of shared memory, and %s has %d",
			entry, sharedBytes, d.Name, d.SharedBytesPerBlock)
	}
	compiler, err := loadNVRTC()
	if err != nil {
		return nil, err
	}
	arch := compiler.target(d.Limits)
	disk, key := configuredCache(), keyOf(src, arch, compiler.identity())
	if cubin := disk.get(key); cubin != nil {
		if kernel, err := d.load(cubin, entry, sharedBytes); err == nil {
			return kernel, dump(src, key, cubin)
		}
	}
	cubin, _, err := compiler.compile(src, arch)
	if err != nil {
		return nil, err
	}
	disk.put(key, cubin)
	kernel, err := d.load(cubin, entry, sharedBytes)
	if err != nil {
		return nil, fmt.Errorf("cannot load %s (compiled by NVRTC %s) on cuda:%d (driver for CUDA %s): %w",
			entry, compiler.version(), d.Ordinal, d.DriverVersion(), err)
	}
	return kernel, dump(src, key, cubin)
}

func (d *Device) load(cubin []byte, entry string, sharedBytes int) (*Kernel, error) {
	// The driver copies the image unless it is told that the caller keeps it.
	image := (*C.char)(unsafe.Pointer(&cubin[0]))
	cEntry := C.CString(entry)
	defer C.free(unsafe.Pointer(cEntry))
	loaded := C.gpu_kernel{context: d.context, shared_bytes: C.uint(sharedBytes)}
	if status := C.gpu_load(d.driver.api, &loaded, image, cEntry, C.int(flag(d.hasClusters()))); status != 0 {
		return nil, d.driver.failure(status)
	}
	return &Kernel{d, entry, loaded}, nil
}

// Launch says how and where a kernel runs.
type Launch struct {
	Grid        [3]int // thread blocks; a zero in y or z counts as 1
	Threads     int    // per block
	SharedBytes int    // dynamic, per block
	Cluster     int    // blocks per cluster, along x; 0 or 1 for none
	// Dependent lets the kernel start before the previous one in the stream has ended, so it must execute
	// griddepcontrol.wait before it touches memory. Cards before sm_90 ignore it.
	Dependent bool
	Stream    uintptr
}

// Launch queues the kernel, whose one parameter is the struct at params, and leaves the thread's current context as it
// was. The struct is copied before Launch returns. Launch does not allocate.
func (k *Kernel) Launch(l Launch, params unsafe.Pointer) error {
	if uint(l.Grid[0]|l.Grid[1]|l.Grid[2]|l.Threads|l.SharedBytes|l.Cluster) > math.MaxInt32 {
		return fmt.Errorf("cannot launch %s as %+v: a size is out of range", k.entry, l)
	}
	shape := C.gpu_shape{
		grid:         [3]C.uint{C.uint(l.Grid[0]), C.uint(max(l.Grid[1], 1)), C.uint(max(l.Grid[2], 1))},
		threads:      C.uint(l.Threads),
		shared_bytes: C.uint(l.SharedBytes),
		dependent:    flag(l.Dependent && k.device.hasClusters()),
		stream:       C.uintptr_t(l.Stream),
	}
	if l.Cluster > 1 {
		shape.cluster = C.uint(l.Cluster)
	}
	driver := k.device.driver
	if status := C.gpu_launch(driver.api, k.loaded, shape, (*C.char)(params)); status != 0 {
		return fmt.Errorf("cannot launch %s on cuda:%d as %+v: %w", k.entry, k.device.Ordinal, l, driver.failure(status))
	}
	return nil
}

// MaxClusters returns how many clusters of this many blocks can be resident on the device at once. It needs sm_90.
func (k *Kernel) MaxClusters(threads, cluster int) (int, error) {
	blocks := C.uint(max(cluster, 1))
	shape := C.gpu_shape{grid: [3]C.uint{blocks, 1, 1}, threads: C.uint(threads), cluster: blocks}
	shape.shared_bytes = k.loaded.shared_bytes
	var count C.int
	driver := k.device.driver
	if status := C.gpu_max_clusters(driver.api, k.loaded, shape, &count); status != 0 {
		return 0, fmt.Errorf("cannot count clusters of %d for %s: %w", cluster, k.entry, driver.failure(status))
	}
	return int(count), nil
}

func flag(set bool) C.uint {
	if set {
		return 1
	}
	return 0
}
