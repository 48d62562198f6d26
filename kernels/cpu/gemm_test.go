//go:build unix

package cpu

import (
	"bytes"
	"math"
	"slices"
	"testing"

	"aiter_go/quant"
)

// A product is a kind of Gemm.
type product struct {
	name      string
	x, w      quant.Format
	quantizeX bool
	precision quant.Precision
}

var products = []product{
	{"W4A4", quant.MXFP4, quant.MXFP4, false, quant.Exact},
	{"QuantizeX", quant.Dense, quant.MXFP4, true, quant.Exact},
	{"NVFP4", quant.NVFP4, quant.NVFP4, false, quant.Exact},
	{"WeightOnlyMXFP4", quant.Dense, quant.MXFP4, false, quant.Exact},
	{"WeightOnlyNVFP4", quant.Dense, quant.NVFP4, false, quant.Exact},
	{"AWQ", quant.Dense, quant.AWQ, false, quant.Exact},
	{"Int8MXFP4", quant.Dense, quant.MXFP4, false, quant.Int8},
	{"Int8NVFP4", quant.Dense, quant.NVFP4, false, quant.Int8},
	{"Int8AWQ", quant.Dense, quant.AWQ, false, quant.Int8},
}

func (m *maker) heavyTailed() float64 { return m.NormFloat64() * math.Exp(m.NormFloat64()) }

// gemm makes a job of at least the given shape.
func (m *maker) gemm(p product, rows, columns, k int) *quant.Gemm {
	job := &quant.Gemm{Alpha: 1, QuantizeX: p.quantizeX, Precision: p.precision}
	dtype, outType := m.floatType(), m.floatType()
	switch p.w {
	case quant.AWQ:
		dtype = oneOf(m, quant.BF16, quant.F16)
		group := oneOf(m, 3, 32, 128, max(k, 1))
		outType, job.W = dtype, m.awq(dtype, quant.RoundUp(columns, 8), quant.CeilDiv(k, group), group, m.NormFloat64)
	case quant.NVFP4:
		job.W = m.fp4(p.w, columns, quant.RoundUp(k, quant.NVBlock), true, m.ordinaryScale(p.w))
		job.Global = oneOf(m, quant.Matrix{}, m.scalar(0.0037))
	default:
		job.W = m.fp4(p.w, columns, k, true, m.ordinaryScale(p.w))
	}
	if k = job.W.K; p.x == quant.Dense {
		job.X = quant.Operand{Rows: rows, K: k, Data: m.floats(dtype, rows, k, oneOf(m, m.NormFloat64, m.heavyTailed))}
	} else {
		job.X = m.fp4(p.x, rows, k, false, m.ordinaryScale(p.x))
	}
	job.Out = m.floats(outType, rows, job.W.Rows, m.NormFloat64)
	return job
}

func decoded(o *quant.Operand) [][]float64 {
	rows := make([][]float64, o.Rows)
	for row := range rows {
		for k := range o.K {
			rows[row] = append(rows[row], o.Value(row, k))
		}
	}
	return rows
}

// withQuantizedX returns the job after the reference has quantized its X.
func withQuantizedX(job *quant.Gemm) *quant.Gemm {
	if !job.QuantizeX {
		return job
	}
	quantize, packed := job.Quantized(make([]byte, job.QuantizedBytes()))
	upTo(job.X.Rows, quantize.Row)()
	return &packed
}

// roundingErrors returns how far the job's precision may move each value of a row of X.
func roundingErrors(job *quant.Gemm, x []float64) (errors []float64) {
	for block := range slices.Chunk(x, quant.MXBlock) {
		var largest float64
		if job.Precision == quant.Int8 {
			largest = max(slices.Max(block), -slices.Min(block))
		}
		errors = append(errors, slices.Repeat([]float64{largest / 250}, len(block))...)
	}
	return errors
}

// checkGemm runs a job and holds every element to the error bound against float64.
func (m *maker) checkGemm(job *quant.Gemm) {
	m.Helper()
	bias := job.Bias
	bias.Data = slices.Clone(bias.Data)
	m.must(Backend{}.Gemm(threeThreads, job))
	m.checkResult(job, bias)
}

func (m *maker) checkResult(job *quant.Gemm, bias quant.Matrix) {
	m.Helper()
	unit := map[quant.DType]float64{quant.BF16: 0x1p-8, quant.F16: 0x1p-11, quant.F32: 0x1p-24}[job.Out.DType]
	underflow := map[quant.DType]float64{quant.F16: 0x1p-25}[job.Out.DType]
	factor := float64(job.Alpha) * float64(globalScale(&job.Global))
	for batch := range max(job.Batches, 1) {
		one := job.Batch(batch)
		ws := decoded(&one.W)
		for row, x := range decoded(&withQuantizedX(&one).X) {
			if job.X.Rows > 64 && row%7 != 0 && row != job.X.Rows-1 { // the reference is slow
				continue
			}
			errors := roundingErrors(job, x)
			for col, w := range ws {
				var want, size, allowed float64
				for k := range w {
					want, size = want+factor*x[k]*w[k], size+math.Abs(factor*x[k]*w[k])
					allowed += math.Abs(factor*w[k]) * errors[k]
				}
				if job.Precision == quant.Int8 && job.W.Format == quant.AWQ { // the weights are not rounded then
					allowed += 0x1p-8 * size
				}
				if bias.Present() {
					want += float64(job.Beta) * float64(bias.Float(row, col))
				}
				got, slack := one.Out.Float(row, col), float64(len(w))*0x1p-27*size+allowed
				rounded := func(v float64) bool { return got == job.Out.DType.Round(v) }
				within := math.Abs(float64(got)-want) <= unit*math.Abs(want)+slack+underflow
				if !within && !rounded(want-slack) && !rounded(want+slack) && (!math.IsNaN(want) || finite(got)) {
					m.Fatalf("%d x %d x %d, batch %d at (%d, %d): got %g, want %g",
						job.X.Rows, len(ws), len(w), batch, row, col, got, want)
				}
			}
		}
	}
}

func eachProduct(t *testing.T, cases int, test func(m *maker, p product)) {
	for _, p := range products {
		sets, count := append(pairSets[:1:1], baseSets...), cases
		if p.precision == quant.Int8 { // most of the way is that of W4A4
			sets, count = baseSets, quant.CeilDiv(cases, 2)
		}
		t.Run(p.name, func(t *testing.T) { eachCaseOn(t, sets, count, func(m *maker) { test(m, p) }) })
	}
}

func TestGemm(t *testing.T) {
	eachProduct(t, 40, func(m *maker, p product) {
		rows, columns := oneOf(m, 1, 1, 2, 3, 4, 15, 23), oneOf(m, 1, 16, 21, 48, 133, 144)
		job := m.gemm(p, rows, columns, oneOf(m, 0, 2, 34, 64, 190, 576, 1056, 2096))
		if m.coin() {
			job.Alpha, job.Beta = oneOf[float32](m, 1, 0.3), oneOf[float32](m, 1, -1.7)
			row := m.floats(m.floatType(), 1, job.W.Rows, m.NormFloat64)
			row.Rows, row.RowStride = job.X.Rows, 0
			job.Bias = oneOf(m, row, job.Out, quant.Matrix{})
		}
		m.checkGemm(job)
	})
}

func TestGemmOfOneRow(t *testing.T) {
	eachProduct(t, 24, func(m *maker, p product) {
		m.odd = m.odd && m.coin()
		m.checkGemm(m.gemm(p, 1, oneOf(m, 16, 71, 144), oneOf(m, 512, 514, 800, 2560)))
	})
}

func TestGemmOfSeveralTiles(t *testing.T) {
	eachProduct(t, 1, func(m *maker, p product) {
		m.checkGemm(m.gemm(p, tileRows+7, 144, 1600))
		m.checkGemm(m.gemm(p, 1, 3*segment+16, 96))
	})
}

func TestQuantizeXHasTheBitsOfTwoCalls(t *testing.T) {
	eachCaseOn(t, append(pairSets, baseSets...), 20, func(m *maker) {
		job := m.gemm(products[1], oneOf(m, 1, 7, 19), 32, oneOf(m, 6, 70, 1120))
		job.X.Data = m.floats(m.floatType(), job.X.Rows, job.X.K, oneOf(m, m.NormFloat64, m.hostile()))
		m.matchReference(func() { m.must(Backend{}.Gemm(oneThread, withQuantizedX(job))) },
			func() error { return Backend{}.Gemm(oneThread, job) }, &job.Out)
	})
}

// relaid returns the same FP4 values in another layout.
func (m *maker) relaid(o *quant.Operand, shuffled, scalesShuffled bool) quant.Operand {
	next := -1
	other := m.packed(o.Format, o.Rows, o.K, shuffled, scalesShuffled, func() byte {
		next++
		return o.ScaleByte(next/o.Blocks(), next%o.Blocks())
	})
	rowBytes := o.K / 2
	for from := range o.Rows * rowBytes {
		row, col, to := from/rowBytes, from%rowBytes, from
		if shuffled {
			to = quant.ShuffledWeightIndex(row, col, rowBytes)
		}
		other.Data.From(to/rowBytes, to%rowBytes)[0] = o.CodePair(row, col)
	}
	return other
}

func TestLayoutsChangeNoBit(t *testing.T) {
	eachProduct(t, 6, func(m *maker, p product) {
		if p.w == quant.AWQ {
			return
		}
		job := m.gemm(p, oneOf(m, 1, 1, 1, 5), 144, oneOf(m, 544, 2560, 2560))
		job.Out = m.contiguous(quant.F32, job.X.Rows, job.W.Rows)
		job.W = m.fp4(p.w, job.W.Rows, job.W.K, true, func() byte { return byte(100 + m.IntN(27)) })
		for layout := range 4 {
			other := *job
			other.W = m.relaid(&job.W, layout&1 != 0, layout&2 != 0 && p.w == quant.MXFP4)
			m.matchReference(func() { m.must(Backend{}.Gemm(oneThread, job)) },
				func() error { return Backend{}.Gemm(oneThread, &other) }, &job.Out)
		}
	})
}

func TestGemmBatches(t *testing.T) {
	eachCase(t, 10, func(m *maker) {
		const batches = 3
		columns := oneOf(m, 5, 70)
		job := m.gemm(products[2], batches, batches*columns, oneOf(m, 48, 1024, 1040))
		job.Out = m.strided(quant.F32, batches, columns)
		job.Batches, job.X.Rows, job.W.Rows = batches, 1, columns
		strides := &job.BatchStrides
		strides.X, strides.XScales, strides.Out = job.X.Data.RowStride, job.X.Scales.RowStride, job.Out.RowStride
		strides.W, strides.WScales = columns*job.W.Data.RowStride, columns*job.W.Scales.RowStride
		m.checkGemm(job)
	})
}

// Every scale byte of the weights meets activations that bring the products back to an ordinary size.
func TestGemmEveryScale(t *testing.T) {
	eachCaseOn(t, append(pairSets, baseSets...), 1, func(m *maker) {
		for b := range 256 {
			for _, p := range products[:5] {
				shape := oneOf(m, [3]int{1, 16, 64}, [3]int{12, 16, 64}, [3]int{1, 128, 128}, [3]int{1, 16, 512})
				rows, columns, k := shape[0], shape[1], shape[2]
				job := m.gemm(p, rows, 1, k)
				job.Out = m.contiguous(quant.BF16, rows, columns)
				job.W = m.fp4(p.w, columns, k, true, func() byte { return byte(b) })
				if inverse := max(254-b, 0); p.x == quant.MXFP4 {
					job.X = m.fp4(p.x, rows, k, false, func() byte { return byte(inverse) })
				} else if p.w == quant.MXFP4 {
					job.X.Data = m.floats(quant.BF16, rows, k, func() float64 {
						return math.Ldexp(oneOf(m, 1, -1.5, 0), inverse-quant.E8M0One)
					})
				}
				m.checkGemm(job)
			}
		}
	})
}

func TestNaNReachesOnlyItsOutputs(t *testing.T) {
	eachProduct(t, 8, func(m *maker, p product) {
		job := m.gemm(p, oneOf(m, 1, 1, 3, 9), 80, 544)
		for _, spoilt := range []quant.Matrix{job.W.Scales, oneOf(m, quant.Matrix{}, job.X.Data, job.X.Scales)} {
			if spoilt.Present() {
				copy(spoilt.Data, bytes.Repeat([]byte{0xFF}, spoilt.DType.Bytes()))
			}
		}
		m.checkGemm(job)
		if finite(job.Out.Float(0, 0)) {
			m.Error("a NaN scale became a number")
		}
	})
}

func TestThreadsChangeNoBit(t *testing.T) {
	eachProduct(t, 1, func(m *maker, p product) {
		for _, shape := range [][3]int{{1, 4112, 1280}, {100, 528, 512}} {
			job := m.gemm(p, shape[0], shape[1], shape[2])
			for _, threads := range []int{3, 8} {
				m.matchReference(func() { m.must(Backend{}.Gemm(oneThread, job)) },
					func() error { return Backend{}.Gemm(testHost{threads: threads}, job) }, &job.Out)
			}
		}
	})
}

// With one weight of 1 in each row, the result must be x itself, however small beside its neighbours.
func TestSelectingWeightsKeepEveryBitOfX(t *testing.T) {
	const k = segment + 96
	eachCaseOn(t, append(pairSets, baseSets...), 24, func(m *maker) {
		format, dtype, rows := oneOf(m, quant.MXFP4, quant.NVFP4), m.floatType(), oneOf(m, 1, 2, 4, 13)
		one := map[quant.Format]byte{quant.MXFP4: quant.E8M0One, quant.NVFP4: quant.EncodeE4M3(1)}[format]
		job := quant.Gemm{W: m.packed(format, k, k, false, false, func() byte { return one }), Alpha: 1}
		clear(job.W.Data.Data)
		for n := range k {
			job.W.Data.From(n, n/2)[0] = quant.EncodeE2M1(1) << (n % 2 * 4)
		}
		span := oneOf(m, 1, 6, 7, 11, 12, 14, 15, 19, 22, 23, 40) // around what each number of digits can hold
		x := m.floats(dtype, rows, k, func() float64 {
			return math.Ldexp((1+0.999*m.Float64())*oneOf(m, 1.0, -1), 15-m.IntN(span))
		})
		job.X, job.Out = quant.Operand{Rows: rows, K: k, Data: x}, m.contiguous(dtype, rows, k)
		m.matchReference(upTo(rows*k, func(i int) { job.Out.SetFloat(i/k, i%k, float64(x.Float(i/k, i%k))) }),
			func() error { return Backend{}.Gemm(oneThread, &job) }, &job.Out)
	})
}

// The largest codes times the largest digits must not overflow the integer sums.
func TestGemmOfLargestValues(t *testing.T) {
	eachProduct(t, 6, func(m *maker, p product) {
		job, v := m.gemm(p, oneOf(m, 1, 2, 5), 128, 512), oneOf(m, 1.9921875, -1.9921875, 1.015625, 1.0039)
		for _, codes := range []quant.Matrix{job.W.Data, job.X.Data} {
			copy(codes.Data, bytes.Repeat([]byte{oneOf[byte](m, 0x77, 0x77, 0xFF)}, len(codes.Data)))
		}
		if p.x == quant.Dense {
			job.X.Data = m.floats(quant.BF16, job.X.Rows, job.X.K, func() float64 { return v })
		}
		m.checkGemm(job)
	})
}

// A product with one activation of 1 gives the rounded weights themselves, also where those overflow.
func TestAWQGemmEveryScale(t *testing.T) {
	eachCase(t, 1, func(m *maker) {
		for i, dtype := range []quant.DType{quant.BF16, quant.BF16, quant.F16, quant.F16} {
			const k, columns = 64, 1 << 16
			rows := 1 + i%2
			job := quant.Gemm{W: m.awq(dtype, columns, 1, k, m.Float64), Alpha: 1}
			job.W.Scales, job.Out = m.everyHalf(dtype), m.contiguous(quant.F32, rows, columns)
			for row := 1; row < k; row++ {
				copy(job.W.Data.From(row, 0), job.W.Zeros.Data)
			}
			job.X = quant.Operand{Rows: rows, K: k, Data: m.floats(dtype, rows, k, func() float64 { return 1 })}
			m.must(Backend{}.Gemm(threeThreads, &job))
			for n := range columns {
				got, want := job.Out.Float(rows-1, n), float32(job.W.Value(n, 0))
				if got != want && (finite(got) || finite(want)) {
					m.Fatalf("scale %#x: got %g, want %g", n, got, want)
				}
			}
		}
	})
}

// Blocks of whole numbers up to 127 lose nothing, and a half is rounded to even.
func TestInt8RoundsEachBlockTo127Steps(t *testing.T) {
	eachProduct(t, 8, func(m *maker, p product) {
		if p.precision != quant.Int8 {
			return
		}
		job := m.gemm(p, oneOf(m, 1, 1, 2, 9), 136, 544)
		if p.w == quant.AWQ {
			job.W = m.awq(quant.F16, 136, 17, 32, func() float64 { return oneOf(m, 0.5, -2) })
		}
		job.X = quant.Operand{Rows: job.X.Rows, K: job.W.K, Data: m.contiguous(quant.F16, job.X.Rows, job.W.K)}
		job.Out = m.contiguous(quant.F32, job.X.Rows, job.W.Rows)
		rounded := *job
		rounded.Precision, rounded.X.Data = quant.Exact, m.contiguous(quant.F16, job.X.Rows, job.W.K)
		for i := range job.X.Rows * job.W.K {
			v, unit := float64(m.IntN(509)-254)/2, math.Ldexp(1, i/quant.MXBlock%5)
			if i%quant.NVBlock == 3 {
				v = oneOf(m, 127.0, -127)
			}
			job.X.Data.SetFloat(i/job.W.K, i%job.W.K, v*unit)
			rounded.X.Data.SetFloat(i/job.W.K, i%job.W.K, math.RoundToEven(v)*unit)
		}
		m.must(Backend{}.Gemm(threeThreads, job))
		m.checkResult(&rounded, quant.Matrix{})
	})
}

// Float32 results of long, heavy-tailed sums hide no change in the order of additions.
func TestBatchInvariantRowsHaveTheBitsOfAnyBatch(t *testing.T) {
	eachProduct(t, 2, func(m *maker, p product) {
		job := oneOf(m, m.gemm, m.pairedGemm)(p, 99, 16, oneOf(m, 200, 2100, 6176))
		if job.Out = m.contiguous(quant.F32, job.X.Rows, job.W.Rows); p.x == quant.Dense {
			job.X.Data = m.floats(job.X.Data.DType, job.X.Rows, job.X.K, m.heavyTailed)
		} else {
			job.X = m.packed(p.x, job.X.Rows, job.X.K, false, false, m.ordinaryScale(p.x))
		}
		m.checkInvariance(job)
	})
}

// checkInvariance compares a few runs of rows, multiplied alone, with the whole product, which it leaves in job.Out.
func (m *maker) checkInvariance(job *quant.Gemm) {
	m.must(Backend{}.Gemm(testHost{threads: 3, invariant: true}, job))
	for _, rows := range []int{1, 2, 3, 4, 5, 17} {
		first, part := m.IntN(job.X.Rows-rows), *job
		part.X.Rows, part.Out = rows, m.contiguous(quant.F32, rows, job.W.Rows)
		if part.X.Data.Data = job.X.Data.From(first, 0); job.X.Format != quant.Dense {
			part.X.Scales.Data = job.X.Scales.From(first, 0)
		}
		m.matchReference(func() { copy(part.Out.Data, job.Out.From(first, 0)) },
			func() error { return Backend{}.Gemm(testHost{threads: 1, invariant: true}, &part) }, &part.Out)
	}
}
