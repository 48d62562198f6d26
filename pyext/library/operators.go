package main

// #include "../boundary.h"
import "C"

import (
	"maps"
	"strings"
	"sync/atomic"
	"unsafe"

	"aiter_go/kernels"
	"aiter_go/pyext"
)

// bindings holds the signatures seen so far. The map is replaced, never changed, so that a call takes no lock.
var bindings atomic.Pointer[map[string]*pyext.Binding]

func init() { bindings.Store(&map[string]*pyext.Binding{}) }

func bind(signature string) (*pyext.Binding, error) {
	known := *bindings.Load()
	if binding, ok := known[signature]; ok {
		return binding, nil
	}
	binding, err := pyext.Bind(signature)
	if err == nil {
		more := maps.Clone(known)
		more[strings.Clone(signature)] = binding
		bindings.Store(&more)
	}
	return binding, err
}

// runOperator runs a call whose name is a signature: see pyext.Bind.
func runOperator(a args) error {
	binding, err := bind(textOf(a.call.name))
	if err != nil {
		return err
	}
	memory := binding.NewArgs()
	for i, field := range binding.Fields {
		switch to := unsafe.Add(memory, field.Offset); field.Kind {
		case pyext.Tensor:
			if address := a.tensor(i); address != 0 {
				pyext.View((*kernels.Tensor)(to), address)
			}
		case pyext.Integer:
			*(*int)(to) = a.integer(i)
		case pyext.Bool:
			*(*bool)(to) = a.integer(i) != 0
		case pyext.Real:
			*(*float64)(to) = a.real(i)
		case pyext.OptionalReal:
			if a.at(i).kind != C.ARG_NONE {
				*(*kernels.OptionalReal)(to) = kernels.OptionalReal{Value: a.real(i), Present: true}
			}
		case pyext.Text:
			*(*string)(to) = a.text(i)
		}
	}
	return binding.Run(a.host(), memory)
}
