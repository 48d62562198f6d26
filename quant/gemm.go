package quant

// Precision says how far a Gemm may stray from the exact product.
type Precision int

// A back end that gains nothing from one of these stays exact.
const (
	Exact Precision = iota
	FP8             // permits 8-bit tensor cores
	Int8            // permits rounding a Dense X to 8-bit integers, with one scale for each block of at most 32
)

// Gemm is Out = Gate(Alpha * Global * XFactors * X @ W^T + Beta * Bias).
//
// The pairs of formats are MXFP4 by MXFP4 and NVFP4 by NVFP4, and Dense by MXFP4, NVFP4 or AWQ.
type Gemm struct {
	X Operand // [M, K]; its Data is never shuffled
	W Operand // [N, K]
	// QuantizeX rounds a Dense X to MXFP4 (Even) first. The result has the bits of doing that in a call of its own.
	QuantizeX bool

	Alpha, Beta float32
	Global      Matrix // optional F32 [1, 1], or [1, N] for one to each row of W; any strides
	XFactors    Matrix // optional F32 [M, 1], without batches
	Bias        Matrix // optional floats [M, N]; RowStride 0 repeats one row. It may be Out itself.
	Gate        Gate   // only with a Dense X that is not quantized, and without batches
	Out         Matrix // floats [M, Gate.Columns(N)] with any strides
	Precision   Precision

	// Batches above 1 repeats the product that often, each time BatchStrides elements further on.
	Batches      int
	BatchStrides struct{ X, XScales, W, WScales, Out int }
}

// Batch returns one product of a batched call.
func (g *Gemm) Batch(index int) Gemm {
	one := *g
	one.Batches = 1
	advance := func(m *Matrix, stride int) { m.Data = m.Data[index*stride*m.DType.Bytes():] }
	advance(&one.X.Data, g.BatchStrides.X)
	advance(&one.X.Scales, g.BatchStrides.XScales)
	advance(&one.W.Data, g.BatchStrides.W)
	advance(&one.W.Scales, g.BatchStrides.WScales)
	advance(&one.Out, g.BatchStrides.Out)
	return one
}

// Quantized splits a call with QuantizeX in two. Scratch holds the packed X: see QuantizedBytes.
func (g *Gemm) Quantized(scratch []byte) (Quantize, Gemm) {
	rows, codeBytes := g.X.Rows, g.X.Rows*g.X.K/2
	quantize := Quantize{
		X:        g.X.Data,
		Codes:    NewMatrix(scratch[:codeBytes], U8, rows, g.X.K/2),
		Scales:   NewMatrix(scratch[codeBytes:g.QuantizedBytes()], U8, rows, g.X.Blocks()),
		Rounding: Even,
	}
	packed := *g
	packed.QuantizeX = false
	packed.X = Operand{Format: MXFP4, Rows: rows, K: g.X.K, Data: quantize.Codes, Scales: quantize.Scales}
	return quantize, packed
}

// QuantizedBytes is the size of X as MXFP4.
func (g *Gemm) QuantizedBytes() int { return g.X.Rows * (g.X.K/2 + g.X.Blocks()) }

// XFactor returns the factor of a row of X.
func (g *Gemm) XFactor(m int) float32 {
	if g.XFactors.Present() {
		return g.XFactors.Float(m, 0)
	}
	return 1
}

// Element is the reference for one element of Out, in a call without QuantizeX or batches.
func (g *Gemm) Element(m, column int) {
	g.Finish(m, column, func(row int) (sum float64) {
		for k := range g.W.K {
			sum += g.X.Value(m, k) * g.W.Value(row, k)
		}
		return sum * float64(g.XFactor(m))
	})
}
