package cpu

import (
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"aiter_go/kernels/backend"
)

const (
	// threadNanos is the least work that is worth a thread, which takes about that long to wake.
	threadNanos = 60_000
	// memberNanos is the same for a thread of the host's team, which mostly is awake.
	memberNanos = 10_000
	// rangeNanos is the least work that a thread takes at once.
	rangeNanos = 5_000
	// checkNanos is the work between two looks at the clock.
	checkNanos = 500_000
	// finishTime is how long the caller waits for the others' last items before it sleeps, and must be woken itself.
	finishTime = 200 * time.Microsecond
	// pollInterval is the time between two questions to Host.Interrupted.
	pollInterval = 100 * time.Millisecond
)

// call is the state that the threads of one operator call share.
type call struct {
	*instructionSet
	host      backend.Host
	invariant bool
	nextPoll  time.Time
	failure   atomic.Pointer[error]
}

func newCall(host backend.Host) *call {
	return &call{
		instructionSet: chosen.Load(), host: host, invariant: host.BatchInvariant(),
		nextPoll: time.Now().Add(pollInterval),
	}
}

func (c *call) fail(err error) { c.failure.CompareAndSwap(nil, &err) }

func (c *call) err() error {
	if err := c.failure.Load(); err != nil {
		return *err
	}
	return nil
}

// poll must run on the caller's goroutine.
func (c *call) poll() {
	if time.Until(c.nextPoll) <= 0 && c.err() == nil {
		if c.host.Interrupted() {
			c.fail(backend.ErrInterrupted)
		}
		c.nextPoll = time.Now().Add(pollInterval)
	}
}

// A worker is one thread's part in a call.
type worker struct {
	*call
	*buffers
	caller    bool
	unchecked int
}

var idleBuffers = sync.Pool{New: func() any { return new(buffers) }}

// proceed notes that work of roughly so many nanoseconds is next, and reports whether the call still wants it.
func (w *worker) proceed(nanos int) bool {
	if w.unchecked += nanos; w.caller && w.unchecked >= checkNanos {
		w.unchecked = 0
		w.poll()
	}
	return w.failure.Load() == nil
}

// each calls do for every index below count, unless the call fails. One takes roughly itemNanos; if that can be
// long, do must ask proceed on the way. Results must not depend on which worker gets which index.
func (c *call) each(count, itemNanos int, do func(w *worker, index int)) error {
	itemNanos = max(itemNanos, 1)
	team, _ := c.host.(backend.Team)
	leastNanos := memberNanos
	if team == nil || !team.HasTeam() {
		team, leastNanos = nil, threadNanos
	}
	threads := max(min(c.host.Threads(), count/max(leastNanos/itemNanos, 1)), 1)
	l := &loop{call: c, itemNanos: itemNanos, do: do, shares: make([]share, threads), done: make(chan struct{})}
	for i := range l.shares {
		l.shares[i].next.Store(int64(i * count / threads))
		l.shares[i].end = (i + 1) * count / threads
	}
	l.unfinished.Store(int64(count))
	switch {
	case threads == 1:
		l.work(true)
	case team != nil:
		team.RunTeam(min(threads, max(runtime.GOMAXPROCS(0), 2)), l.join)
	default:
		recruit(l, threads-1)
		l.join(0)
	}
	return c.err()
}

// join takes part in a loop. Member 0 is the caller, who stays to the end.
func (l *loop) join(member int) {
	if l.work(member == 0); member == 0 && l.unfinished.Load() > 0 {
		l.wait()
	}
}

// A loop has a share of its indices for each thread, which so uses what it has prefetched. A thread that is done with
// its own helps with the others.
type loop struct {
	*call
	itemNanos          int
	do                 func(w *worker, index int)
	shares             []share
	joined, unfinished atomic.Int64
	done               chan struct{}
}

// A share fills a cache line.
type share struct {
	next atomic.Int64
	end  int
	_    [48]byte
}

// take hands out ranges that shrink towards the end, where short ones balance the threads.
func (s *share) take(least int) (first, end int) {
	left := s.end - int(s.next.Load())
	if left <= 0 {
		return 0, 0
	}
	size := max(left/4, least)
	end = int(s.next.Add(int64(size)))
	return end - size, min(end, s.end)
}

// wait waits for the items, not for the helpers: one that is slow to wake finds nothing left to do.
func (l *loop) wait() {
	for start := time.Now(); l.unfinished.Load() > 0; {
		if time.Since(start) > finishTime {
			select {
			case <-l.done:
			case <-time.After(pollInterval):
				l.poll()
			}
		}
	}
}

func (l *loop) work(caller bool) {
	defer restoreFloats(standardFloats())
	w := &worker{call: l.call, buffers: idleBuffers.Get().(*buffers), caller: caller}
	defer idleBuffers.Put(w.buffers)
	own, least := int(l.joined.Add(1)-1), max(rangeNanos/l.itemNanos, 1)
	for i := range l.shares {
		s := &l.shares[(own+i)%len(l.shares)]
		for first, end := s.take(least); first < end; first, end = s.take(least) {
			l.run(w, first, end)
			if l.unfinished.Add(int64(first-end)) == 0 {
				close(l.done)
			}
		}
	}
}

func (l *loop) run(w *worker, first, end int) {
	defer func() {
		if r := recover(); r != nil {
			l.fail(fmt.Errorf("internal error in the CPU back end: %v", r))
		}
	}()
	for index := first; index < end && w.proceed(l.itemNanos); index++ {
		l.do(w, index)
	}
}
