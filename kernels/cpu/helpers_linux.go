package cpu

import (
	"runtime"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Helpers sleep on a futex, where one system call wakes them all. Go's scheduler would wake one thread, which then
// wakes the next, and so on: on 16 cores that made a call of 440 us take 730.
var helpers = struct {
	sync.Mutex
	count  int
	seats  chan *loop
	offers atomic.Uint32
}{seats: make(chan *loop, 1024)}

// recruit asks so many helpers to join a loop. Concurrent calls share the helpers.
func recruit(l *loop, count int) {
	count = min(count, max(runtime.GOMAXPROCS(0)-1, 1))
	for range count {
		select {
		case helpers.seats <- l:
		default: // the helpers are far behind, and the caller can do without them
		}
	}
	helpers.offers.Add(1)
	futex(futexWake, uint32(count))
	helpers.Lock()
	defer helpers.Unlock()
	for ; helpers.count < count; helpers.count++ {
		go help()
	}
}

func help() {
	for {
		seen := helpers.offers.Load()
		select {
		case l := <-helpers.seats:
			l.work(false)
		default:
			futex(futexWait, seen)
		}
	}
}

const futexWait, futexWake = 128, 129 // private to this process

// futex ignores errors: all that can occur are early wake-ups.
func futex(operation uintptr, value uint32) {
	unix.Syscall6(unix.SYS_FUTEX, uintptr(unsafe.Pointer(&helpers.offers)), operation, uintptr(value), 0, 0, 0)
}
