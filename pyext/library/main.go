// Command library is built as libaiter_go.so. It knows nothing of Python: its one entry takes boundary.h's Call.
package main

// #include "../boundary.h"
import "C"

import (
	"errors"
	"fmt"
	"runtime/debug"

	"aiter_go/kernels"
)

func main() {}

//export aiter_go_call
func aiter_go_call(call *C.Call) {
	// A panic that left this function would abort the process.
	defer func() {
		if reason := recover(); reason != nil {
			if refused, ok := reason.(kernels.TypeError); ok {
				fail(call, refused)
			} else {
				fail(call, fmt.Errorf("a bug in aiter_go: %v\n%s", reason, debug.Stack()))
			}
		}
	}()
	run := runOperator
	if command, ok := commands[textOf(call.name)]; ok {
		run = command
	}
	if err := run(args{call}); err != nil {
		fail(call, err)
	}
}

func fail(call *C.Call, err error) {
	switch {
	case errors.As(err, new(kernels.TypeError)):
		call.status = C.CALL_TYPE_ERROR
	case errors.As(err, new(kernels.ValueError)):
		call.status = C.CALL_VALUE_ERROR
	default:
		call.status = C.CALL_FAILED
	}
	call.reply = C.CString(err.Error())
}
