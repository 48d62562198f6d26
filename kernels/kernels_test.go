package kernels

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"unsafe"

	"aiter_go/kernels/backend"
	"aiter_go/quant"
)

// recorder is a host, and a back end that keeps the jobs it is given. It runs only copies.
type recorder struct {
	backend.Host
	jobs
}

type jobs struct {
	backend.Backend
	gemm   quant.Gemm
	gemms  int
	copies []quant.Copy
}

func (r *recorder) Backend() backend.Backend          { return &r.jobs }
func (r *recorder) Scratch(bytes int) ([]byte, error) { return make([]byte, bytes), nil }

func (j *jobs) Gemm(_ backend.Host, job *quant.Gemm) error {
	j.gemm = *job
	j.gemms++
	return nil
}

func (j *jobs) Copy(_ backend.Host, job *quant.Copy) error {
	j.copies = append(j.copies, *job)
	for run := range job.Runs() {
		job.Move(run)
	}
	return nil
}

func zeros(dtype *DType, shape ...int) Tensor {
	like := Tensor{DType: dtype, Device: Device{Kind: CPU}, Shape: shape}
	return like.packedLike(make([]byte, product(shape)*dtype.Bytes+1))
}

func shuffledProduct() *Product {
	return &Product{
		Names: "A A_scale B B_scale out", X: zeros(FP4x2, 4, 32), XScale: zeros(E8M0, 32, 8), W: zeros(U8, 16, 32),
		WScale: zeros(U8, 32, 8), Flags: XScaleShuffled | WShuffled | WScaleShuffled, Alpha: 1, Precision: "exact",
		Out: zeros(BF16, 4, 16),
	}
}

func TestBadProductsReachNoBackEnd(t *testing.T) {
	for message, spoil := range map[string]func(*Product){
		"A has dtype float32, expected uint8 or float4_e2m1fn_x2":      func(p *Product) { p.X.DType = F32 },
		"B_scale is None, expected a tensor":                           func(p *Product) { p.WScale = Tensor{} },
		"B of shape [16, 16] has K = 32, expected K = 64":              func(p *Product) { p.W = zeros(U8, 16, 16) },
		"A_scale has shape [31, 8], expected shuffled scales of at le": func(p *Product) { p.XScale.Shape[0] = 31 },
		"B is on device cuda:1, expected cpu like A":                   func(p *Product) { p.W.Device = Device{CUDA, 1} },
		"A is on device ROCm, which aiter_go does not support":         func(p *Product) { p.X.Device.Kind = "ROCm" },
		"A has shape [2147483648, 32], expected every dimension below": func(p *Product) { p.X.Shape[0] = 1 << 31 },
		"B has shape [16, 32] but no memory":                           func(p *Product) { p.W.Data = nil },
		"B has strides [-32, 1], expected none to be negative":         func(p *Product) { p.W.Strides[0] = -32 },
		"out has shape [3, 16], expected [4, 16], or [4 or more, 16]":  func(p *Product) { p.Out.Shape[0] = 3 },
		"out overlaps B in memory":                                     func(p *Product) { p.Out.Data = p.W.Data },
		"out has shape [4, 16] and strides [15, 1], so its elements":   func(p *Product) { p.Out.Strides[0] = 15 },
		`precision is "fast", expected "exact", "fp8" or "int8"`:       func(p *Product) { p.Precision = "fast" },
		"bias has shape [4], expected [16], [1, 16] or [4, 16]": func(p *Product) {
			p.Bias, p.Beta = zeros(F32, 4), 1
		},
		"out starts at address": func(p *Product) {
			for _, tensor := range []*Tensor{&p.X, &p.XScale, &p.W, &p.WScale, &p.Out} {
				tensor.Device.Kind = CUDA
			}
			p.Out.Data = unsafe.Add(p.Out.Data, 1)
		},
	} {
		host, p := new(recorder), shuffledProduct()
		spoil(p)
		err := Gemm(host, p)
		typed := errors.As(err, new(TypeError)) || errors.As(err, new(ValueError))
		if !typed || !strings.HasPrefix(err.Error(), message) || host.gemms > 0 {
			t.Errorf("got %v after %d launches, want %q", err, host.gemms, message)
		}
	}
}

func TestBiasIsNotCheckedWhileBetaIsZero(t *testing.T) {
	host, p := new(recorder), shuffledProduct()
	p.Bias = Tensor{DType: I32, Device: Device{Kind: "mps"}, Shape: []int{3}, Strides: []int{1}}
	if err := Gemm(host, p); err != nil || host.gemms != 1 || host.gemm.Bias.Present() {
		t.Errorf("got %v and the job %+v", err, host.gemm)
	}
}

func TestAGoodProductAllocatesNothing(t *testing.T) {
	host, p := new(recorder), shuffledProduct()
	if allocations := testing.AllocsPerRun(100, func() { must(Gemm(host, p)) }); allocations > 0 {
		t.Errorf("%v allocations for each call", allocations)
	}
}

func BenchmarkChecks(b *testing.B) {
	host, p := new(recorder), shuffledProduct()
	for b.Loop() {
		must(Gemm(host, p))
	}
}

func TestShufflingContiguousWeightsMovesWholePieces(t *testing.T) {
	host := new(recorder)
	must(ShuffleWeight(host, &ShuffleWeightArgs{X: zeros(BF16, 3, 32, 64), Layout: 16, Out: zeros(BF16, 3, 32, 64)}))
	want := []quant.Axis{axis(6, 2048, 2048), axis(8, 256, 16), axis(16, 16, 128)}
	if job := host.copies[0]; len(host.copies) != 1 || job.RunBytes != 16 || !slices.Equal(job.Axes, want) {
		t.Errorf("runs of %d bytes along %v, want 16 along %v", job.RunBytes, job.Axes, want)
	}
}

// offsets lists where each element starts, in row-major order, as bytes from base.
func offsets(t *Tensor, base []byte) []int {
	all := []int{int(uintptr(t.Data) - uintptr(unsafe.Pointer(&base[0])))}
	for axis, size := range t.Shape {
		var longer []int
		for _, offset := range all {
			for i := range size {
				longer = append(longer, offset+i*t.Strides[axis]*t.DType.Bytes)
			}
		}
		all = longer
	}
	return all
}

func TestGatheringMoreAxesThanACopyHas(t *testing.T) {
	x := zeros(U8, slices.Repeat([]int{2}, quant.MaxAxes+2)...)
	slices.Reverse(x.Strides)
	memory := x.bytes()
	rand.NewChaCha8([32]byte{}).Read(memory)
	var want []byte
	for _, offset := range offsets(&x, memory) {
		want = append(want, memory[offset])
	}
	host := new(recorder)
	packed := (&call{host: host, backend: host.Backend()}).gather(&x)
	if !bytes.Equal(packed.bytes(), want) || len(host.copies[0].Axes) > quant.MaxAxes {
		t.Error("the copy differs, or has too many axes")
	}
}

func TestOverlapAgreesWithMarkingEveryByte(t *testing.T) {
	random, memory := rand.New(rand.NewPCG(1, 2)), make([]byte, 1024)
	view := func() (Tensor, map[int]int) {
		v := Tensor{DType: []*DType{U8, BF16, F32}[random.IntN(3)], Data: unsafe.Pointer(&memory[random.IntN(60)])}
		for range random.IntN(4) {
			v.Shape, v.Strides = append(v.Shape, random.IntN(5)), append(v.Strides, random.IntN(14))
		}
		uses := map[int]int{}
		for _, offset := range offsets(&v, memory) {
			for i := range v.DType.Bytes {
				uses[offset+i]++
			}
		}
		return v, uses
	}
	for range 50000 {
		out, written := view()
		input, read := view()
		want := false
		for offset, count := range written {
			want = want || count > 1 || read[offset] > 0
		}
		err := func() (err error) {
			defer begin(nil).end(&err)
			out.needApartFrom([]*Tensor{&input})
			return nil
		}()
		if (err != nil) != want {
			t.Fatalf("got %v for %+v and %+v", err, out, input)
		}
	}
}

func TestLargeInterleavedViewsAreApart(t *testing.T) {
	const rows, cols = 1 << 22, 1 << 12
	var memory [2]uint16 // only addresses are compared
	even := Tensor{DType: BF16, Data: unsafe.Pointer(&memory[0]), Shape: []int{rows, cols}, Strides: []int{2 * cols, 2}}
	odd := even
	odd.Data = unsafe.Pointer(&memory[1])
	if even.overlapsItself() || even.overlaps(&odd, odd.spanBytes()+2) || !even.overlaps(&even, even.spanBytes()) {
		t.Error("even and odd columns must be apart, and a view must overlap itself")
	}
}
