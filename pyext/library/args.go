package main

// #include "../boundary.h"
import "C"

import (
	"fmt"
	"unsafe"

	"aiter_go/kernels"
)

// args reads a call's arguments by position. Those past the end are None.
type args struct{ call *C.Call }

var none = C.Arg{kind: C.ARG_NONE}

func (a args) at(index int) *C.Arg {
	if index >= int(a.call.count) {
		return &none
	}
	return &unsafe.Slice(a.call.args, a.call.count)[index]
}

func (a args) need(index int, kind C.int, expected string) *C.Arg {
	arg := a.at(index)
	if arg.kind != kind {
		panic(kernels.TypeError(fmt.Sprintf("argument %d of %s is not %s", index, textOf(a.call.name), expected)))
	}
	return arg
}

// host is on the device of the first tensor.
func (a args) host() uintptr { return uintptr(unsafe.Pointer(a.call.host)) }

func (a args) tensor(index int) uintptr {
	if a.at(index).kind == C.ARG_NONE {
		return 0
	}
	return uintptr(unsafe.Pointer(&a.need(index, C.ARG_TENSOR, "a tensor").tensor))
}

func (a args) integer(index int) int { return int(a.need(index, C.ARG_INTEGER, "an int").integer) }

func (a args) real(index int) float64 {
	if a.at(index).kind == C.ARG_INTEGER {
		return float64(a.integer(index))
	}
	return float64(a.need(index, C.ARG_REAL, "a float").real)
}

// text is Python's memory, valid for this call only: clone what must outlive it.
func (a args) text(index int) string { return textOf(a.need(index, C.ARG_TEXT, "a str").text) }

func textOf(text C.Text) string {
	return unsafe.String((*byte)(unsafe.Pointer(text.bytes)), text.length)
}

// reply makes the call return a text.
func (a args) reply(text string, err error) error {
	if err == nil {
		a.call.reply = C.CString(text)
	}
	return err
}
