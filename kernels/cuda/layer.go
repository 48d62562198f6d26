package cuda

import (
	"strings"

	"aiter_go/gpu"
	"aiter_go/kernels/cuda/plan"
	"aiter_go/quant"
)

// Layer describes calls on contiguous, aligned tensors without naming any, to ask about their plans.
type Layer struct {
	N, K      int
	Format    quant.Format
	Group     int         // of a format without a fixed block
	ScaleType quant.DType // of a format with float scales; 0 for DType
	Shuffled  bool        // the weights, and the scales if the format shuffles them
	DType     quant.DType
	PackedX   bool // the activations come in the weights' format, and DType is only the result's
	QuantizeX bool
	BiasType  quant.DType // of one row; 0 for none
	Precision quant.Precision
	Gate      quant.Gate
	// RowGlobals says that the rows have several global scales. For experts, those of the first product do.
	RowGlobals     bool
	BatchInvariant bool

	// With a Routing, this is a layer of experts, whose first product has the weights [N, K].
	plan.Routing
	WeighFirst, Masked bool
	DownGroup          int
	DownBiasType       quant.DType

	// Override, if not empty, takes the place of what Force has set.
	Override string
}

func (l *Layer) gemm(m int) *quant.Gemm {
	format := formats[l.Format]
	job := &quant.Gemm{W: format.placeholder(l, l.N, l.K), QuantizeX: l.QuantizeX, Precision: l.Precision, Gate: l.Gate}
	job.X = quant.Operand{Rows: m, K: l.K, Data: placeholderMatrix(l.DType, m, l.K)}
	job.Out = placeholderMatrix(l.DType, m, l.Gate.Columns(l.N))
	if l.BiasType != 0 {
		job.Bias = placeholderMatrix(l.BiasType, m, l.N)
		job.Bias.RowStride = 0
	}
	if l.RowGlobals {
		job.Global = placeholderMatrix(quant.F32, 1, l.N)
	}
	if l.PackedX {
		job.X = format.placeholder(l, m, l.K)
		job.X.Shuffled = false
	}
	return job
}

func (l *Layer) stack(n, k int) quant.Stack {
	s := quant.Stack{All: quant.Operand{Format: l.Format}, Count: l.Experts, N: n, K: k}
	lastRow, lastK := s.Origin(s.Count - 1)
	s.All = formats[l.Format].placeholder(l, lastRow+n, lastK+k)
	if l.BiasType != 0 {
		s.Bias = placeholderMatrix(l.BiasType, s.Count, n)
	}
	return s
}

func (l *Layer) experts(m int) *quant.Experts {
	down := *l
	down.Group, down.BiasType = l.DownGroup, l.DownBiasType
	job := &quant.Experts{
		X: placeholderMatrix(l.DType, m, l.K), Up: l.stack(l.N, l.K), Down: down.stack(l.K, l.Gate.Columns(l.N)),
		Gate: l.Gate, QuantizeX: l.QuantizeX, WeighFirst: l.WeighFirst, Out: placeholderMatrix(l.DType, m, l.K),
	}
	job.Routing.IDs = placeholderMatrix(quant.I32, m, l.PerToken)
	if l.Masked {
		job.Routing.Mask = placeholderMatrix(quant.I32, 1, l.AllExperts)
	} else {
		job.Routing.Map = placeholderMatrix(quant.I32, 1, l.AllExperts)
	}
	if l.RowGlobals {
		job.Up.Globals = placeholderMatrix(quant.F32, l.Experts, 2)
	}
	return job
}

func (l *Layer) rehearse(r *rehearsal, m int) error {
	r.invariant = l.BatchInvariant
	if l.Routed() {
		return Backend{}.Experts(r, l.experts(m))
	}
	return Backend{}.Gemm(r, l.gemm(m))
}

func (l *Layer) rehearsalOn(ordinal int) (*rehearsal, *gpu.Device, error) {
	r := &rehearsal{kernels: map[kernel]bool{}}
	device, err := gpu.OpenFor(ordinal, 0)
	if err != nil {
		return nil, nil, err
	}
	if r.card, err = cardOf(device); err != nil {
		return nil, nil, err
	}
	if r.override = *overruling(); l.Override != "" {
		r.override, err = plan.ParseOverride(l.Override)
	}
	return r, device, err
}

// Describe says how a call with m rows of activations would run on a device.
func (l *Layer) Describe(ordinal, m int) (string, error) {
	r, _, err := l.rehearsalOn(ordinal)
	if err != nil {
		return "", err
	}
	err = l.rehearse(r, m)
	return strings.Join(r.plans, " | "), err
}

// Precompile loads every kernel that calls with 1 to mostM rows of activations need, and returns their number.
func (l *Layer) Precompile(ordinal, mostM int) (int, error) {
	r, device, err := l.rehearsalOn(ordinal)
	if err != nil {
		return 0, err
	}
	for p := (plan.Problem{M: 1, Routing: l.Routing}); p.M <= mostM; p.M = p.PlannedM() + 1 {
		if err := l.rehearse(r, p.M); err != nil {
			return 0, err
		}
	}
	return len(r.kernels), r.load(device)
}
