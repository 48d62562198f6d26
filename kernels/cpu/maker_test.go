//go:build unix

package cpu

import (
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"aiter_go/quant"
)

type testHost struct {
	threads     int
	invariant   bool
	interrupted func() bool
}

func (testHost) Device() int            { return 0 }
func (testHost) Stream() uintptr        { return 0 }
func (h testHost) Threads() int         { return h.threads }
func (h testHost) BatchInvariant() bool { return h.invariant }
func (h testHost) Interrupted() bool    { return h.interrupted != nil && h.interrupted() }

// Scratch is full of NaN, since a back end must not count on its contents.
func (testHost) Scratch(size int) ([]byte, error) { return bytes.Repeat([]byte{0xFF}, size), nil }

var oneThread = testHost{threads: 1}

// The pairSets differ from avx512 only in the method paired.
var baseSets, pairSets = []string{"avx512", "avx2", "portable"}, []string{"amx", "avx512-bf16"}

// eachSet runs a test on instruction sets, and skips by name those that the machine lacks.
func eachSet[T interface {
	testing.TB
	Run(string, func(T)) bool
}](t T, names []string, test func(t T)) {
	for _, name := range names {
		t.Run(name, func(t T) {
			if err := Force(name); err != nil {
				t.Skip(err)
			}
			defer chosen.Store(available[0])
			test(t)
		})
	}
}

// A maker makes seeded random operands, each against a page that faults when it is touched.
type maker struct {
	testing.TB
	*rand.Rand
	// odd gives some inputs gaps between their rows or their columns, or makes them column-major.
	odd bool
}

func newMaker(t testing.TB, seed int) *maker {
	return &maker{TB: t, Rand: rand.New(rand.NewPCG(uint64(seed), 4))}
}

// eachCase runs seeded cases on the baseSets. Every other one has odd strides.
func eachCase(t *testing.T, count int, test func(m *maker)) { eachCaseOn(t, baseSets, count, test) }

func eachCaseOn(t *testing.T, sets []string, count int, test func(m *maker)) {
	eachSet(t, sets, func(t *testing.T) {
		for seed := range count {
			t.Run("", func(t *testing.T) {
				m := newMaker(t, seed)
				m.odd = seed%2 == 1
				test(m)
			})
		}
	})
}

func oneOf[T any](m *maker, choices ...T) T { return choices[m.IntN(len(choices))] }

func (m *maker) coin() bool { return m.IntN(2) == 0 }

func (m *maker) floatType() quant.DType { return oneOf(m, quant.BF16, quant.F16, quant.F32) }

func (m *maker) must(err error) {
	m.Helper()
	if err != nil {
		m.Fatal(err)
	}
}

// guarded returns bytes 255, which are NaN in every type, that end at a guard page or now and then start at one.
func (m *maker) guarded(size int) []byte {
	page := os.Getpagesize()
	inner := quant.RoundUp(size, page)
	memory, err := unix.Mmap(-1, 0, inner+2*page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	m.must(err)
	m.Cleanup(func() { m.must(unix.Munmap(memory)) })
	m.must(unix.Mprotect(memory[:page], unix.PROT_NONE))
	m.must(unix.Mprotect(memory[page+inner:], unix.PROT_NONE))
	data := memory[page+oneOf(m, 0, inner-size, inner-size, inner-size):][:size:size]
	for i := range data {
		data[i] = 0xFF
	}
	return data
}

func (m *maker) contiguous(dtype quant.DType, rows, cols int) quant.Matrix {
	return quant.NewMatrix(m.guarded(rows*cols*dtype.Bytes()), dtype, rows, cols)
}

func (m *maker) strided(dtype quant.DType, rows, cols int) quant.Matrix {
	if !m.odd || rows*cols == 0 {
		return m.contiguous(dtype, rows, cols)
	}
	strides := oneOf(m, [2]int{cols, 1}, [2]int{cols + 3, 1}, [2]int{2*cols + 1, 2}, [2]int{1, rows})
	data := m.guarded(((rows-1)*strides[0] + (cols-1)*strides[1] + 1) * dtype.Bytes())
	return quant.Matrix{Data: data, DType: dtype, Rows: rows, Cols: cols, RowStride: strides[0], ColStride: strides[1]}
}

func (m *maker) floats(dtype quant.DType, rows, cols int, value func() float64) quant.Matrix {
	matrix := m.strided(dtype, rows, cols)
	for i := range rows * cols {
		matrix.SetFloat(i/cols, i%cols, value())
	}
	return matrix
}

func (m *maker) scalar(v float64) quant.Matrix {
	return m.floats(quant.F32, 1, 1, func() float64 { return v })
}

func (m *maker) randomBytes(dtype quant.DType, rows, cols int) quant.Matrix {
	matrix := m.strided(dtype, rows, cols)
	_, err := rand.NewChaCha8([32]byte{m.anyByte(), m.anyByte()}).Read(matrix.Data)
	m.must(err)
	return matrix
}

// hostile returns runs of values that share a size anywhere in float32's range. They are rich in ties and zeros,
// with a rare NaN or infinity.
func (m *maker) hostile() func() float64 {
	count, size := 0, 0.0
	return func() float64 {
		if count++; count%64 == 1 {
			size = oneOf(m, 0, 1, 1, 1, 0x1p-20, 0x1p-130, 0x1p124, math.Ldexp(1, m.IntN(280)-150))
		}
		switch choice := m.IntN(1000); {
		case choice == 0:
			return oneOf(m, math.NaN(), math.Inf(1), math.Inf(-1))
		case choice < 500:
			return size * float64(m.IntN(33)) / 4 * oneOf(m, 1.0, -1)
		default:
			return size * m.NormFloat64()
		}
	}
}

// packed returns random codes with the given scales. Shuffled scales have padding 255.
func (m *maker) packed(format quant.Format, rows, k int, shuffled, scalesShuffled bool,
	scale func() byte) quant.Operand {
	o := quant.Operand{Format: format, Rows: rows, K: k, Shuffled: shuffled, ScalesShuffled: scalesShuffled}
	o.Data = m.randomBytes(quant.U8, rows, k/2)
	blocks := o.Blocks()
	if scalesShuffled {
		padded := quant.RoundUp(blocks, quant.ScaleTileCols)
		o.Scales = m.strided(quant.U8, quant.RoundUp(rows, quant.ScaleTileRows), padded)
	} else {
		o.Scales = m.strided(quant.U8, rows, blocks)
	}
	for i := range rows * blocks {
		if scalesShuffled {
			i = quant.ShuffledScaleIndex(i/blocks, i%blocks, blocks)
		}
		o.Scales.From(i/o.Scales.Cols, i%o.Scales.Cols)[0] = scale()
	}
	return o
}

// fp4 picks the layouts among those that the shape allows.
func (m *maker) fp4(format quant.Format, rows, k int, mayShuffle bool, scale func() byte) quant.Operand {
	shuffled := mayShuffle && rows%quant.WeightGroupRows == 0 && k%pieceDepth == 0 && m.coin()
	return m.packed(format, rows, k, shuffled, format == quant.MXFP4 && m.coin(), scale)
}

func (m *maker) ordinaryScale(format quant.Format) func() byte {
	if format == quant.NVFP4 {
		return func() byte { return byte(m.IntN(0x7F) | m.IntN(2)<<7) }
	}
	return func() byte { return byte(122 + m.IntN(8)) }
}

func (m *maker) anyByte() byte { return byte(m.Uint32()) }

func (m *maker) awq(dtype quant.DType, rows, groups, group int, scale func() float64) quant.Operand {
	return quant.Operand{
		Format: quant.AWQ, Rows: rows, K: groups * group, Group: group,
		Data:   m.randomBytes(quant.I32, groups*group, rows/quant.AWQColumns),
		Zeros:  m.randomBytes(quant.I32, groups, rows/quant.AWQColumns),
		Scales: m.floats(dtype, groups, rows, scale),
	}
}

// matchReference runs the reference and then the back end on the same outputs, and compares their bits.
// All NaNs count as equal.
func (m *maker) matchReference(reference func(), run func() error, outputs ...*quant.Matrix) {
	m.Helper()
	reference()
	wanted := make([]quant.Matrix, len(outputs))
	for i, out := range outputs {
		wanted[i] = *out
		wanted[i].Data = slices.Clone(out.Data)
		for j := range out.Data {
			out.Data[j] = 0xA5
		}
	}
	m.must(run())
	for i, out := range outputs {
		floats, size := out.DType != quant.U8 && out.DType != quant.I32, out.DType.Bytes()
		for j := range out.Rows * out.Cols {
			row, col := j/out.Cols, j%out.Cols
			got, want := out.From(row, col)[:size], wanted[i].From(row, col)[:size]
			if !bytes.Equal(got, want) && !(floats && isNaN(out.Float(row, col)) && isNaN(wanted[i].Float(row, col))) {
				m.Fatalf("output %d at (%d, %d): got bytes %x, want %x", i, row, col, got, want)
			}
		}
	}
}

func isNaN(v float32) bool { return v != v }

// upTo returns what calls do for every index below count.
func upTo(count int, do func(int)) func() {
	return func() {
		for i := range count {
			do(i)
		}
	}
}
