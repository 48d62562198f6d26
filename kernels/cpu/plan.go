package cpu

import "aiter_go/quant"

const (
	// tileRows and tileColumns are the shape of the part of Out that a thread sums at once.
	// A segment of that many rows of X stays in the L2 cache while the panels of W pass. AVX2, with which that cache
	// may be small, takes half the rows.
	tileRows, tileColumns = 192, 256
	// tileFloats is the room for its sums. Tiles of AWQ weights are as wide as that allows.
	tileFloats = pairedRows * (tileColumns + maxPanel + vectorFloats)
	// transposedFloats is the same for the method paired.
	transposedFloats = (tileColumns + maxPanel) * (pairedRows + sheetRows)
	// cachedBytes is how much of X we expect to stay there.
	cachedBytes = 256 << 10
	// directRows is the most rows of X for which weights are decoded in registers, not into the L1 cache.
	directRows = 4
)

// A method is a way to sum a tile. It decides the rounding, so it must not depend on the number of threads.
type method int

const (
	exact   method = iota // in float64, one column at a time
	integer               // on intBlocks: each block's sum is exact, and they are added in their order
	split                 // on a splitX, and floats for the segments of rows that it cannot hold
	paired                // on pairs of bfloat16
	tables                // in float32, for one row: each column of AWQ looks its weights up in a table
	floats                // in float32: runs of products are summed, and the runs are added in their order
)

// The lengths of a run.
const (
	carefulRun = 8
	shortRun   = 16 // that of the direct kernels
	longRun    = 0  // all that is decoded at once
)

// chooseMethod looks at the number of rows only if the caller lets their bits depend on it.
func (c *call) chooseMethod(job *quant.Gemm, weights *quant.Operand) (_ method, run int) {
	dense, rows, k := job.X.Format == quant.Dense && !job.QuantizeX, job.X.Rows, job.W.K
	awq := weights.Format.Traits().Transposed
	wholePieces := !awq || weights.Group%pieceDepth == 0 && k%pieceDepth == 0
	integers, careful := !dense || job.Precision == quant.Int8 && wholePieces, k < 512 && job.Out.DType == quant.F32
	// The error that is allowed shrinks with K faster than that of a float32 sum does. Short sums therefore need more
	// precision, and middling ones, where no 16-bit rounding hides the error, the shortest runs.
	switch {
	case k < quant.NVBlock || dense && k < 64 && job.Out.DType == quant.F32:
		return exact, 0
	case !careful && wholePieces && (!awq || weights.RoundedTo() == quant.BF16) && c.pairsPay(job, integers):
		return paired, 0
	case integers:
		return integer, 0
	case careful:
		return floats, carefulRun
	case !c.invariant && awq && rows == 1 && c.awq.lookUp != nil && weights.Group%tableDepth == 0 && k%tableDepth == 0:
		return tables, 0
	case awq && (c.invariant || rows == 1):
		return floats, shortRun
	}
	run = shortRun
	if !c.invariant && (awq || rows > c.floatDirectRows) {
		run = longRun
	}
	// The 11 bits of a float16 would leave too many strays beside 16-bit whole numbers.
	fits := job.X.Data.DType == quant.BF16 || job.X.Data.DType == quant.F16 && rows <= digitRows && !awq && !c.invariant
	if c.splits && fits && min(job.W.Rows, k) >= 128 && wholePieces &&
		(!awq || weights.RoundedTo() == quant.BF16 && rows >= awqSplitRows) {
		return split, run
	}
	return floats, run
}

// pairsPay reports whether the method paired can do a job, and faster than integers or floats.
func (c *call) pairsPay(job *quant.Gemm, integers bool) bool {
	if c.pairs == nil || job.X.Format != quant.MXFP4 && !job.QuantizeX &&
		(job.X.Format != quant.Dense || job.X.Data.DType != quant.BF16) {
		return false
	}
	switch rows := job.X.Rows; {
	case c.invariant:
		return c.pairs.invariant
	case !integers:
		return rows >= c.pairs.leastRows
	default:
		return rows >= c.pairs.leastIntRows
	}
}

// A plan says how a Gemm is done.
type plan struct {
	job *quant.Gemm
	// weights holds the job's W from row origin on. For an expert, the job's own W is only a shape.
	weights  *quant.Operand
	origin   int
	rounding quant.Rounding // of QuantizeX
	method   method
	run      int
	x        activations
	split    splitX
	pairs    pairedX
	// rows and columns are the shape of a tile, and sumStride the distance between its rows in buffers.sums.
	rows, columns, sumStride int
	macsPerNano              int
}

func (c *call) newPlan(job *quant.Gemm, weights *quant.Operand, origin int) *plan {
	rows, k, block := job.X.Rows, job.W.K, c.forFormat(job.W.Format).block
	p := &plan{
		job: job, weights: weights, origin: origin, rounding: quant.Even,
		x: newActivations(0, k), macsPerNano: c.macsPerNano,
	}
	p.method, p.run = c.chooseMethod(job, weights)
	// A tile whose weights start within a group that the kernels read as a whole also sums the rows before them.
	lead := 0
	if unit := rowUnit(weights); origin%unit != 0 || p.twoPasses() && job.W.Rows/2%unit != 0 {
		lead = maxPanel
	}
	if job.X.Format != quant.Dense || job.QuantizeX || p.method == integer {
		p.x = newActivations(block, k)
	} else if p.method == split {
		p.split = c.newSplitX(&job.X, weights)
	} else if p.method == paired {
		p.x.stride = 0
	}
	// Equal heights avoid a last tile that decodes all its weights for a few rows. The tallest kernels divide a band.
	most, unit, threads := tileRows*c.panel/maxPanel, bandRows, max(c.host.Threads(), 1)
	if p.method == paired {
		most, unit = pairedRows, 2*sheetRows
		p.pairs.stride = 2 * quant.RoundUp(k, pieceDepth)
	}
	down := quant.CeilDiv(rows, most)
	p.rows = min(rows, quant.RoundUp(quant.CeilDiv(rows, down), unit))
	switch {
	case weights.Format.Traits().Transposed:
		lead = quant.RoundUp(lead, maxChunk)
		widest := min((tileFloats/p.sumRows()-vectorFloats)/maxChunk*maxChunk, maxStrip) - lead
		if p.method == paired {
			widest = min(widest, transposedFloats/p.transposedStride()/maxChunk*maxChunk-lead)
		}
		across := quant.RoundUp(quant.CeilDiv(p.passRows(), widest), quant.CeilDiv(threads, down))
		p.columns = quant.RoundUp(quant.CeilDiv(p.passRows(), across), maxChunk)
	case p.cached():
		p.columns = 2 * maxPanel
	default: // X passes once for each tile
		p.columns = min(quant.RoundUp(quant.CeilDiv(p.passRows()*down, 4*threads), 2*maxPanel), tileColumns)
	}
	p.sumStride = p.columns + lead + vectorFloats
	return p
}

// rowUnit is the number that the first row of a sum must be a multiple of.
func rowUnit(weights *quant.Operand) int {
	switch {
	case weights.Format.Traits().Transposed:
		return quant.AWQColumns
	case weights.Shuffled || weights.ScalesShuffled:
		return maxPanel
	default:
		return 1
	}
}

// twoPasses reports whether the up rows lie so far from the gate rows that a tile sums them apart.
func (p *plan) twoPasses() bool { return p.job.Gate.Paired() && p.job.Gate.Pairing == quant.Halves }

// passRows is the number of rows of weights that the tiles divide among them.
func (p *plan) passRows() int {
	if p.twoPasses() {
		return p.job.W.Rows / 2
	}
	return p.job.W.Rows
}

// tiles counts those of one batch.
func (p *plan) tiles() int {
	return quant.CeilDiv(p.job.X.Rows, p.rows) * quant.CeilDiv(p.passRows(), p.columns)
}

// tileNanos estimates the time that a tile takes.
func (p *plan) tileNanos() int { return 200 + p.nanos(p.job.W.K)*(p.job.W.Rows/p.passRows()) }

// sumRows is the number of rows of buffers.sums that a tile's kernels write.
func (p *plan) sumRows() int {
	if p.method == paired {
		return quant.RoundUp(p.rows, sheetRows)
	}
	return p.rows
}

// preparedUnits counts the rows of X, or the groups of them that are prepared together.
func (p *plan) preparedUnits() int {
	switch p.method {
	case paired:
		return quant.CeilDiv(p.job.X.Rows, sheetRows)
	case split:
		return quant.CeilDiv(p.job.X.Rows, p.split.band)
	default:
		return p.job.X.Rows
	}
}

// scratchBytes is the size of the prepared activations of one batch, a multiple of 64.
func (p *plan) scratchBytes() int {
	rows := p.job.X.Rows
	return rows*p.x.stride + p.split.bytes() + quant.RoundUp(rows, sheetRows)*p.pairs.stride
}

// place gives the activations their memory.
func (p *plan) place(scratch []byte) {
	rest := scratch[p.job.X.Rows*p.x.stride:]
	p.x.data, p.pairs.data = scratch, rest
	if p.method == split {
		p.split.place(rest)
	}
}

// cached reports whether a tile's whole rows of X stay in the cache.
func (p *plan) cached() bool {
	if p.method == paired { // the processors that have it have 1 MB or more
		return p.sumRows()*p.pairs.stride <= 2*cachedBytes
	}
	if p.method == split {
		return p.split.inDigits || p.rows*p.split.stride <= cachedBytes
	}
	return p.rows*p.x.stride <= cachedBytes
}

// nanos estimates the time that so many k of a tile take.
func (p *plan) nanos(depth int) int {
	const weightsPerNano = 20 // what one core reads from memory
	weights := p.columns * depth
	switch macs := p.rows * weights; p.method {
	case exact:
		return 16*weights + 2*macs
	case paired:
		return weights/weightsPerNano + macs/(10*p.macsPerNano)
	case integer:
		return weights/weightsPerNano + macs/(3*p.macsPerNano)
	default:
		return weights/weightsPerNano + macs/p.macsPerNano
	}
}

// prepareNanos estimates the time that a segment of one of the preparedUnits takes.
func (p *plan) prepareNanos() int {
	switch p.method {
	case split:
		return 3 * p.split.band * segmentNanos
	case paired:
		return min(p.rows, sheetRows) * segmentNanos
	default:
		return 2 * segmentNanos
	}
}
