package cpu

import (
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"aiter_go/kernels/backend"
)

const (
	// threadNanos is the least work that is worth a thread: a goroutine takes about 100 us to start on another core.
	threadNanos = 100_000
	// taskNanos is about how much work a thread takes at once.
	taskNanos = 25_000
	// pollInterval is the time between two questions to Host.Interrupted.
	pollInterval = 100 * time.Millisecond
)

// call is the state that the threads of one operator call share.
type call struct {
	host     backend.Host
	nextPoll time.Time
	failure  atomic.Pointer[error]
}

func newCall(host backend.Host) *call {
	return &call{host: host, nextPoll: time.Now().Add(pollInterval)}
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
	if time.Until(c.nextPoll) < 0 {
		if c.host.Interrupted() {
			c.fail(backend.ErrInterrupted)
		}
		c.nextPoll = time.Now().Add(pollInterval)
	}
}

// spread calls do on ranges that cover 0..count, unless the call fails. An item takes roughly itemNanos.
// Neither the ranges nor the results may depend on the number of threads.
func (c *call) spread(count, itemNanos int, do func(first, end int)) {
	itemNanos = max(itemNanos, 1)
	step := max(taskNanos/itemNanos, 1)
	var next atomic.Int64
	work := func(caller bool) {
		defer func() {
			if r := recover(); r != nil {
				c.fail(fmt.Errorf("internal error in the CPU back end: %v", r))
			}
		}()
		for c.err() == nil {
			first := int(next.Add(int64(step))) - step
			if first >= count {
				return
			}
			do(first, min(first+step, count))
			if caller {
				c.poll()
			}
		}
	}
	var helpers sync.WaitGroup
	for range min(c.host.Threads(), count, count/max(threadNanos/itemNanos, 1)) - 1 {
		helpers.Go(func() { work(false) })
	}
	work(true)
	helpers.Wait()
}

// each calls do for every index below count.
func (c *call) each(count, itemNanos int, do func(index int)) error {
	c.spread(count, itemNanos, func(first, end int) {
		for index := first; index < end; index++ {
			do(index)
		}
	})
	return c.err()
}
