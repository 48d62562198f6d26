package gpu

// #include <stdlib.h>
// #include "driver.h"
import "C"

import (
	"fmt"
	"sync"
	"sync/atomic"
)

// driver is the loaded and initialised CUDA driver.
type driver struct {
	api     *C.driver_api // in C memory, or cgo would inspect every field at each launch
	version int           // 1000 * major + 10 * minor
	devices []atomic.Pointer[Device]
}

var (
	driverFile   = "libcuda.so.1"
	loadedDriver atomic.Pointer[driver]
	opening      sync.Mutex // held while the driver is loaded or a device opened
)

const driverAdvice = "install NVIDIA's driver for CUDA 12 or newer (in a container, pass the GPU through)"

// loadDriver is called with opening held. A failure is not remembered.
func loadDriver() (*driver, error) {
	if d := loadedDriver.Load(); d != nil {
		return d, nil
	}
	lib, err := openLibrary(driverFile)
	if err != nil {
		return nil, fmt.Errorf("cannot load the CUDA driver (%w): %s", err, driverAdvice)
	}
	d := &driver{api: (*C.driver_api)(C.calloc(1, C.sizeof_driver_api))}
	err = lib.bind(symbols{
		"cuInit":                            &d.api.init,
		"cuDriverGetVersion":                &d.api.version,
		"cuGetErrorName":                    &d.api.error_name,
		"cuGetErrorString":                  &d.api.error_text,
		"cuDeviceGetCount":                  &d.api.device_count,
		"cuDeviceGet":                       &d.api.device,
		"cuDeviceGetName":                   &d.api.device_name,
		"cuDeviceGetAttribute":              &d.api.device_attribute,
		"cuDevicePrimaryCtxRetain":          &d.api.retain_context,
		"cuCtxGetCurrent":                   &d.api.current_context,
		"cuStreamGetCtx":                    &d.api.stream_context,
		"cuCtxGetId":                        &d.api.context_id,
		"cuCtxGetDevice":                    &d.api.context_device,
		"cuCtxPushCurrent_v2":               &d.api.push_context,
		"cuCtxPopCurrent_v2":                &d.api.pop_context,
		"cuThreadExchangeStreamCaptureMode": &d.api.exchange_capture_mode,
		"cuModuleLoadData":                  &d.api.load_module,
		"cuModuleUnload":                    &d.api.unload_module,
		"cuModuleGetFunction":               &d.api.module_function,
		"cuFuncGetAttribute":                &d.api.function_attribute,
		"cuFuncSetAttribute":                &d.api.set_function_attribute,
		"cuLaunchKernelEx":                  &d.api.launch,
		"cuOccupancyMaxActiveClusters":      &d.api.max_clusters,
		"cuTensorMapEncodeTiled":            &d.api.encode_tensor_map,
	})
	if err != nil {
		return nil, fmt.Errorf("the CUDA driver is too old (%w): %s", err, driverAdvice)
	}
	_ = lib.bind(symbols{"cuCtxGetDevResource": &d.api.context_resource}) // it came with green contexts, in CUDA 12.4
	var version, count C.int
	if status := C.gpu_start(d.api, &version, &count); status != 0 {
		return nil, fmt.Errorf("cannot start the CUDA driver: %w", d.failure(status))
	}
	d.version, d.devices = int(version), make([]atomic.Pointer[Device], count)
	loadedDriver.Store(d)
	return d, nil
}

// failure turns a CUresult other than success into an error.
func (d *driver) failure(status C.int) error {
	var name, text *C.char
	C.gpu_describe_error(d.api, status, &name, &text)
	if name == nil {
		return fmt.Errorf("CUDA error %d", status)
	}
	return fmt.Errorf("%s (%s)", C.GoString(text), C.GoString(name))
}
