package cpu

import "aiter_go/quant"

const (
	// tileRows and tileColumns are the shape of the part of Out that a thread sums at once.
	// A segment of that many rows of X stays in the L2 cache while the panels of W pass.
	tileRows, tileColumns = 96, 128
	// cachedBytes is how much of X we expect to stay there.
	cachedBytes = 256 << 10
)

// A method is a way to sum a tile. It decides the rounding, so it must not depend on the number of threads.
type method int

const (
	exact       method = iota // in float64, one column at a time
	intDirect                 // FP4 by FP4, each block's sum an exact integer
	intStreamed               // the same for one long row of X, for which gathering W costs too much
	splitDirect               // intDirect on digitRows, and floatDirect for the segments that those cannot hold
	floatDirect               // FP4 weights decoded in registers
	floatTiled                // FP4 weights decoded into the L1 cache, for many rows of X
	awqDirect
	awqTiled
)

func (s *instructionSet) chooseMethod(job *quant.Gemm) method {
	floats, rows, k := job.X.Format == quant.Dense && !job.QuantizeX, job.X.Rows, job.W.K
	// The error that is allowed shrinks with K faster than that of a float32 sum does. Short sums therefore need more
	// precision, and middling ones, where no 16-bit rounding hides the error, floatDirect's short chains.
	switch {
	case k < quant.NVBlock || floats && k < 64 && job.Out.DType == quant.F32:
		return exact
	case !floats && rows == 1 && k >= 512:
		return intStreamed
	case !floats:
		return intDirect
	case job.W.Format == quant.AWQ && rows == 1:
		return awqDirect
	case job.W.Format == quant.AWQ:
		return awqTiled
	case rows <= 4 && job.X.Data.DType != quant.F32 && min(job.W.Rows, k) >= 128 && job.Batches <= 1 && s != &portable:
		return splitDirect
	case rows <= 4 || k < 512 && job.Out.DType == quant.F32:
		return floatDirect
	default:
		return floatTiled
	}
}

// A plan says how a Gemm is done.
type plan struct {
	job      *quant.Gemm
	method   method
	x        activations
	digits   digitRows
	streamed streamedRows
	// rows and columns are the shape of a tile, and sumStride the distance between its rows in buffers.sums.
	rows, columns, sumStride int
	macsPerNano              int
}

func (c *call) newPlan(job *quant.Gemm) *plan {
	rows, k, block := job.X.Rows, job.W.K, c.forFormat(job.W.Format).block
	p := &plan{job: job, method: c.chooseMethod(job), x: newActivations(0, k), macsPerNano: c.macsPerNano}
	if job.X.Format != quant.Dense || job.QuantizeX {
		p.x = newActivations(block, k)
	} else if p.method == splitDirect {
		p.digits = digitRows{newActivations(block, k), rows, make([]byte, rows*quant.CeilDiv(k, segment))}
	}
	if p.method == intStreamed {
		p.streamed.plane = quant.RoundUp(k/2, 64)
	}
	// Equal heights avoid a last tile that decodes all its weights for a few rows. The tallest kernels divide 24.
	p.rows = min(rows, quant.RoundUp(quant.CeilDiv(rows, quant.CeilDiv(rows, tileRows)), 24))
	switch {
	case p.method == awqDirect: // a row of the weights runs along N, and memory is best read in long runs
		p.columns = min(quant.RoundUp(quant.CeilDiv(job.W.Rows, max(c.host.Threads(), 1)), tileColumns), segment)
	case p.method != awqTiled && p.cached():
		p.columns = tileColumns / 2
	default:
		p.columns = tileColumns
	}
	p.sumStride = p.columns + vectorFloats
	return p
}

// cached reports whether a tile's whole rows of X stay in the cache.
func (p *plan) cached() bool { return p.method == splitDirect || p.rows*p.x.stride <= cachedBytes }

// nanos estimates the time that so many k of a tile take.
func (p *plan) nanos(depth int) int {
	const weightsPerNano = 20 // what one core reads from memory
	weights := p.columns * depth
	switch macs := p.rows * weights; p.method {
	case exact:
		return 16*weights + 2*macs
	case intDirect, intStreamed:
		return weights/weightsPerNano + macs/(3*p.macsPerNano)
	case awqDirect, awqTiled:
		return weights/weightsPerNano + (4*weights+macs)/p.macsPerNano
	default:
		return weights/weightsPerNano + macs/p.macsPerNano
	}
}

// prepareNanos estimates the time that a segment of X takes.
func (p *plan) prepareNanos() int {
	if p.method == splitDirect {
		return 8 * segmentNanos
	}
	return 2 * segmentNanos
}
