// Package gpu compiles CUDA source with NVRTC, keeps the result in a cache on disk, and launches it through the CUDA
// driver. Both libraries are loaded at run time, so building needs no CUDA toolkit and running needs no GPU until a
// device is opened. The package knows no operator.
package gpu

/*
#cgo LDFLAGS: -ldl
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

// dlerror belongs to the thread, so it is read in the same C call.
static void *open_library(const char *name, char *problem, size_t size) {
	void *handle = dlopen(name, RTLD_NOW | RTLD_LOCAL);
	if (!handle) snprintf(problem, size, "%s", dlerror());
	return handle;
}

static const char *file_of(void *symbol) {
	Dl_info info;
	return dladdr(symbol, &info) ? info.dli_fname : "";
}
*/
import "C"

import (
	"errors"
	"fmt"
	"unsafe"
)

// library is a shared library that stays loaded for the life of the process.
type library struct {
	name   string
	handle unsafe.Pointer
}

func openLibrary(name string) (library, error) {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	var problem [1024]C.char
	handle := C.open_library(cName, &problem[0], C.size_t(len(problem)))
	if handle == nil {
		return library{}, errors.New(C.GoString(&problem[0]))
	}
	return library{name, handle}, nil
}

// symbols maps a function's name to the C function pointer that is to hold its address.
type symbols map[string]**[0]byte

func (l library) bind(wanted symbols) error {
	for name, target := range wanted {
		cName := C.CString(name)
		address := C.dlsym(l.handle, cName)
		C.free(unsafe.Pointer(cName))
		if address == nil {
			return fmt.Errorf("%s has no %s", l.name, name)
		}
		*target = (*[0]byte)(address)
	}
	return nil
}

// fileOf returns the path of the library that holds a function.
func fileOf(function *[0]byte) string {
	return C.GoString(C.file_of(unsafe.Pointer(function)))
}

// getenv reads C's environment. Inside another program, os.Getenv knows only the variables that the process started
// with, not those that Python has set since.
func getenv(name string) string {
	cName := C.CString(name)
	defer C.free(unsafe.Pointer(cName))
	return C.GoString(C.getenv(cName))
}
