//go:build unix

package cpu

import (
	"errors"
	"strings"
	"sync/atomic"
	"testing"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

func TestEachVisitsEveryIndexOnce(t *testing.T) {
	for threads := range 6 {
		for _, count := range []int{0, 1, 7, 5000} {
			visits := make([]atomic.Int32, count)
			err := newCall(testHost{threads: threads}).each(count, threadNanos/3, func(_ *worker, i int) {
				visits[i].Add(1)
			})
			for i := range visits {
				if visits[i].Load() != 1 || err != nil {
					t.Fatalf("%d threads: index %d had %d visits; error %v", threads, i, visits[i].Load(), err)
				}
			}
		}
	}
}

func TestSmallOrSingleThreadedWorkStaysWithTheCaller(t *testing.T) {
	for threads, nanos := range map[int]int{8: threadNanos / 1000, 1: threadNanos} {
		err := newCall(testHost{threads: threads}).each(1000, nanos, func(w *worker, _ int) {
			if !w.caller {
				panic("another goroutine took work")
			}
		})
		if err != nil {
			t.Error(err)
		}
	}
}

// untilStopped keeps a worker busy for as long as the call wants it to be.
func untilStopped(w *worker) {
	for w.proceed(checkNanos) {
	}
}

func TestPanicOfAnyGoroutineIsAnError(t *testing.T) {
	for _, caller := range []bool{true, false} {
		err := newCall(testHost{threads: 2}).each(2, threadNanos, func(w *worker, _ int) {
			if w.caller == caller {
				panic("broken")
			}
			untilStopped(w)
		})
		if err == nil || !strings.Contains(err.Error(), "broken") {
			t.Errorf("got %v, want the panic's message", err)
		}
	}
}

func TestInterruptWhileOnlyAHelperWorks(t *testing.T) {
	var callerIsDone bool // the race detector complains if any other goroutine asks the host
	host, helperStarted := testHost{threads: 2, interrupted: func() bool { return callerIsDone }}, make(chan struct{})
	err := newCall(host).each(2, threadNanos, func(w *worker, _ int) {
		if w.caller {
			<-helperStarted
			callerIsDone = true
		} else {
			helperStarted <- struct{}{}
			untilStopped(w)
		}
	})
	if !errors.Is(err, backend.ErrInterrupted) {
		t.Errorf("got %v, want %v", err, backend.ErrInterrupted)
	}
}

// These calls would take many minutes, yet need little memory: all their rows are the same.
func TestInterruptEndsALongCall(t *testing.T) {
	const endless = 1 << 30
	host := testHost{threads: 1, interrupted: func() bool { return true }}
	eachProduct(t, 1, func(m *maker, p product) {
		job := m.gemm(p, 9, 8, 4096)
		job.Out.Cols, job.Out.ColStride = endless, 0
		job.W.Rows, job.W.Shuffled, job.W.ScalesShuffled = endless, false, false
		for _, matrix := range []*quant.Matrix{&job.W.Data, &job.W.Scales, &job.W.Zeros} {
			matrix.RowStride = 0
			if clear(matrix.Data); p.w == quant.AWQ {
				matrix.Cols, matrix.ColStride = endless, 0
			}
		}
		if err := (Backend{}).Gemm(host, job); !errors.Is(err, backend.ErrInterrupted) {
			m.Errorf("got %v, want %v", err, backend.ErrInterrupted)
		}
	})
}

func TestForce(t *testing.T) {
	names := InstructionSets()
	if names[len(names)-1] != "portable" {
		t.Errorf("got %q, want portable last", names)
	}
	if err := Force("sse"); err == nil || !strings.Contains(err.Error(), `"sse"`) {
		t.Errorf("got %v, want an error that names the set", err)
	}
	for _, step := range [][2]string{{"portable", "portable"}, {"", names[0]}} {
		if err := Force(step[0]); err != nil || chosen.Load().name != step[1] {
			t.Errorf("Force(%q): got %s and error %v, want %s", step[0], chosen.Load().name, err, step[1])
		}
	}
}
