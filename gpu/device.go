package gpu

// #include "driver.h"
import "C"

import "fmt"

// Device is one card, used through one context. A green context has only some of the card's SMs.
type Device struct {
	Ordinal int
	Name    string
	Limits
	BandwidthIsAssumed bool // the driver does not tell it

	driver  *driver
	handle  C.int
	context C.uintptr_t
	others  *contexts
}

// Limits is what a planner needs to know of a card.
type Limits struct {
	Major, Minor         int // compute capability
	SMs                  int
	SharedBytesPerBlock  int // the most that a kernel can opt in to
	SharedBytesPerSM     int
	MemoryBytesPerSecond float64 // peak
}

// Arch names the card's own target for a compiler. On Hopper that is the variant with wgmma, which runs nowhere else.
func (l Limits) Arch() string {
	if l.Major == 9 && l.Minor == 0 {
		return "sm_90a"
	}
	return fmt.Sprintf("sm_%d%d", l.Major, l.Minor)
}

// hasClusters reports whether the card has thread block clusters and programmatic dependent launch.
func (l Limits) hasClusters() bool { return l.Major >= 9 }

// DriverVersion is the newest CUDA version that the card's driver supports, such as "13.0".
func (d *Device) DriverVersion() string {
	return fmt.Sprintf("%d.%d", d.driver.version/1000, d.driver.version%1000/10)
}

// DeviceCount returns how many cards the driver sees, loading it if need be.
func DeviceCount() (int, error) {
	opening.Lock()
	defer opening.Unlock()
	d, err := loadDriver()
	if err != nil {
		return 0, err
	}
	return len(d.devices), nil
}

// Open returns the whole card with this ordinal, in its primary context: the one that the CUDA runtime uses unless it
// is told otherwise. It loads the driver if need be, and after the first success takes no lock.
func Open(ordinal int) (*Device, error) {
	if d := loadedDriver.Load(); d != nil && uint(ordinal) < uint(len(d.devices)) {
		if device := d.devices[ordinal].Load(); device != nil {
			return device, nil
		}
	}
	opening.Lock()
	defer opening.Unlock()
	d, err := loadDriver()
	if err != nil {
		return nil, err
	}
	if uint(ordinal) >= uint(len(d.devices)) {
		return nil, fmt.Errorf("there is no cuda:%d: the driver sees %d device(s)", ordinal, len(d.devices))
	}
	if d.devices[ordinal].Load() == nil {
		device, err := d.open(ordinal)
		if err != nil {
			return nil, fmt.Errorf("cannot use cuda:%d: %w", ordinal, err)
		}
		d.devices[ordinal].Store(device)
	}
	return d.devices[ordinal].Load(), nil
}

// assumedBytesPerSecondPerSM is for cards that share the CPU's memory, and report a clock or a bus of 0. Jetson Thor
// has 273 GB/s for 20 SMs, and DGX Spark as much for 48.
const assumedBytesPerSecondPerSM = 10e9

func (d *driver) open(ordinal int) (*Device, error) {
	var handle C.int
	var name [256]C.char
	if status := C.gpu_find_device(d.api, C.int(ordinal), &handle, &name[0], C.int(len(name)-1)); status != 0 {
		return nil, d.failure(status)
	}
	limits, err := d.limits(handle)
	if err != nil {
		return nil, err
	}
	device := &Device{Ordinal: ordinal, Name: C.GoString(&name[0]), Limits: limits, driver: d, handle: handle}
	device.others = &contexts{devices: map[C.gpu_context]*Device{}}
	if device.MemoryBytesPerSecond <= 0 {
		device.MemoryBytesPerSecond, device.BandwidthIsAssumed = assumedBytesPerSecondPerSM*float64(device.SMs), true
	}
	if device.Major < 8 {
		return nil, fmt.Errorf("%s is %s, and the kernels need sm_80 (Ampere) or later", device.Name, device.Arch())
	}
	if status := C.gpu_retain_context(d.api, handle, &device.context); status != 0 {
		return nil, d.failure(status)
	}
	return device, nil
}

func (d *driver) limits(handle C.int) (Limits, error) {
	var l Limits
	var memoryKHz, busBits int
	for attribute, target := range map[C.int]*int{ // CUdevice_attribute
		16: &l.SMs,
		36: &memoryKHz,
		37: &busBits,
		75: &l.Major,
		76: &l.Minor,
		81: &l.SharedBytesPerSM,
		97: &l.SharedBytesPerBlock,
	} {
		var value C.int
		if status := C.gpu_device_attribute(d.api, handle, attribute, &value); status != 0 {
			return Limits{}, d.failure(status)
		}
		*target = int(value)
	}
	const transfersPerCycle = 2
	l.MemoryBytesPerSecond = transfersPerCycle * float64(memoryKHz) * 1000 * float64(busBits) / 8
	return l, nil
}
