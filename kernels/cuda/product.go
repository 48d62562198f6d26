package cuda

import "aiter_go/quant"

type batchStrides struct{ x, xScales, w, wScales, out int }

// product mirrors product.cuh.
type product struct {
	x, w                                         operand
	bias, out                                    matrix
	global, staged, tokenFactors, rowScales      uintptr
	relayedSums, relayFlags, stagingCounts       uintptr
	batchStrideBytes                             batchStrides
	alpha, beta                                  float32
	batches, rowTiles, tokenTiles, stages, spans uint32
	relayedTiles, runStages, longRuns, counters  uint32
	headTiles, headSpans, firstBand, band        uint32
	slots, prefetchSpans                         uint32
}

func productOf(job *quant.Gemm) product {
	return product{
		x: operandOf(&job.X), w: operandOf(&job.W), bias: matrixOf(&job.Bias), out: matrixOf(&job.Out),
		global: address(job.Global.Data), batchStrideBytes: batchStrideBytes(job),
		alpha: job.Alpha, beta: job.Beta, batches: uint32(max(job.Batches, 1)),
	}
}

// follow tells the kernels their plan.
func (params *product) follow(p *plan, d delivery) {
	params.rowTiles, params.tokenTiles = uint32(p.rowTiles), uint32(p.tokenTiles)
	params.stages, params.spans = uint32(p.stages), uint32(p.spans())
	params.slots, params.prefetchSpans = uint32(p.slots), uint32(p.prefetchSpans())
	params.firstBand, params.band = uint32(p.firstBand), uint32(p.band)
	params.headTiles, params.headSpans = params.tokenTiles, params.spans
	if d.overlapped {
		params.headTiles, params.headSpans = uint32(p.headTiles), uint32(p.headSpans)
	}
	relayedStages := p.relayedTiles * p.stages
	params.relayedTiles = uint32(p.relayedTiles)
	params.runStages, params.longRuns = uint32(relayedStages/p.ctas), uint32(relayedStages%p.ctas)
}

func batchStrideBytes(job *quant.Gemm) batchStrides {
	if job.Batches <= 1 {
		return batchStrides{}
	}
	s := &job.BatchStrides
	return batchStrides{
		s.X * job.X.Data.DType.Bytes(), s.XScales,
		s.W * job.W.Data.DType.Bytes(), s.WScales * job.W.Scales.DType.Bytes(),
		s.Out * job.Out.DType.Bytes(),
	}
}

// activations says how a kernel reads X.
type activations struct {
	xFormat      quant.Format
	xAccess      access
	xScaleLayout layout
	quantizeX    bool
}

// weights says how gemm.cu copies W.
type weights struct {
	wFormat               quant.Format
	wLayout, wScaleLayout layout
	scaleUnit             int // the bytes of scales that can be copied at once: 16, 8, 4 or 1
	groupBlocks           int // AWQ: how many consecutive blocks of 32 k are sure to share a group, 1 or 4
	mmaType               quant.DType
}

// results says how gemm.cu stores.
type results struct {
	outType    quant.DType
	quadStores bool
	biasType   quant.DType // with quadStores; 0 for no bias
}

// operands is what gemm.cu needs to know of a call besides its tiling.
type operands struct {
	activations
	weights
	results
	pieces int
}

// operandsOf reports false if only gemm_plain.cu can take the call.
func operandsOf(job *quant.Gemm) (o operands, fast bool) {
	x, strides := &job.X, batchStrideBytes(job)
	o.activations = activations{x.Format, floatAccess(&x.Data), scaleLayout(x), job.QuantizeX}
	if x.Format != quant.Dense {
		o.xAccess = 0
		if hasWords(x) && strides.x%4 == 0 {
			o.xAccess = vector
		}
	}
	quadBytes := 4 * job.Out.DType.Bytes()
	o.outType = job.Out.DType
	o.quadStores = job.W.Rows%4 == 0 && rowsAligned(&job.Out, quadBytes) && strides.out%quadBytes == 0 &&
		(!job.Bias.Present() || job.Bias.RowStride == 0 || x.Rows == 1)
	if o.quadStores && job.Bias.Present() {
		o.biasType = job.Bias.DType
	}

	o.weights, fast = weightsOf(&job.W, strides)
	o.pieces = 1
	if x.Format == quant.Dense && !job.QuantizeX {
		switch {
		case x.Data.DType == quant.F32:
			return o, false
		case x.Data.DType == quant.F16 && o.wFormat == quant.MXFP4:
			o.pieces = 2
		default:
			o.mmaType = x.Data.DType
		}
	}
	return o, fast
}

func weightsOf(w *quant.Operand, strides batchStrides) (described weights, fast bool) {
	described = weights{w.Format, codeLayout(w), scaleLayout(w), 16, 1, quant.BF16}
	if w.K == 0 || w.K%32 != 0 || strides.w%16 != 0 {
		return described, false
	}
	if w.Format == quant.AWQ {
		if w.Group%span == 0 {
			described.groupBlocks = 4
		}
		return described, w.Group%32 == 0 && w.Rows%32 == 0 &&
			rowsAligned(&w.Data, 16) && rowsAligned(&w.Scales, 16) && rowsAligned(&w.Zeros, 16)
	}
	described.scaleUnit = scaleUnit(w, strides.wScales)
	if w.Shuffled {
		return described, described.wLayout == shuffled && address(w.Data.Data)%16 == 0
	}
	return described, rowsAligned(&w.Data, 16)
}

func scaleUnit(w *quant.Operand, batchStrideBytes int) int {
	if w.ScalesShuffled {
		if w.Scales.Contiguous() && address(w.Scales.Data)%16 == 0 {
			return 16
		}
		return 1
	}
	for unit := 16; unit >= 4; unit /= 2 {
		if rowsAligned(&w.Scales, unit) && w.Blocks()%unit == 0 && batchStrideBytes%unit == 0 {
			return unit
		}
	}
	return 1
}
