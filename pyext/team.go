package pyext

// #include <stdint.h>
import "C"

import "runtime/cgo"

//export aiter_go_work
func aiter_go_work(job C.uintptr_t, member C.int) { cgo.Handle(job).Value().(func(int))(int(member)) }
