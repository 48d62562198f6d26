package quant

// Stack holds the weights [N, K] of Count experts, one after another as checkpoints stack them, without padding.
type Stack struct {
	// All is every expert as one operand, in which Origin finds each.
	//
	// FP4 stacks along the rows: All is [Count*N, K], and row n of expert e is its row e*N + n, in Data and Scales,
	// plain or shuffled. Shuffled codes have N a multiple of 16, so each expert's are whole groups, from byte
	// e*N*K/2. Shuffled scales are one matrix, so an expert may start in the middle of a tile of 32 rows.
	//
	// A Transposed format (AWQ) stacks along K: All is [N, Count*K], so Data is [Count*K, N/8], Scales
	// [Count*K/Group, N] and Zeros [Count*K/Group, N/8]. Expert e starts at row e*K of Data and row e*K/Group of the
	// other two.
	All         Operand
	Count, N, K int

	// Globals is optional: F32 [Count, 1], or [Count, 2] for the gate rows and the up rows. Any strides.
	Globals Matrix
	// Bias is optional: floats [Count, N], in the order of the rows of the weights. Any strides.
	Bias Matrix
}

// Origin returns where in All an expert's element (0, 0) is.
func (s *Stack) Origin(expert int) (row, k int) {
	if s.All.Format.Traits().Transposed {
		return 0, expert * s.K
	}
	return expert * s.N, 0
}

// Epilogue returns a product that has one expert's global scales and bias, the shape of its weights, and no operands.
func (s *Stack) Epilogue(expert int, gate Gate) Gemm {
	return Gemm{
		W:     Operand{Format: s.All.Format, Rows: s.N, K: s.K},
		Alpha: 1, Beta: 1, Global: s.Globals.Repeated(expert), Bias: s.Bias.Repeated(expert), Gate: gate, Batches: 1,
	}
}

// Routing sends each of M tokens to T experts. Slot number token*T + t is its t-th. M*T is below 2^31.
// All matrices may have any strides, and at most one of Mask and Map is present.
type Routing struct {
	IDs     Matrix // I32 or I64 [M, T]; a token may name an expert twice
	Weights Matrix // floats [M, T]

	// Mask is optional: I32 [1, G], not 0 for each of the G global experts that is held here. An id's local index is
	// the number of such entries before it.
	Mask Matrix
	// Map is optional: I32 [1, G], the local index of each global expert, or -1.
	Map Matrix
	// Tokens is optional: I32 [1, 1]. The slots of tokens from that number on are empty, whatever they hold.
	Tokens Matrix
}

// Slots is M*T.
func (r *Routing) Slots() int { return r.IDs.Rows * r.IDs.Cols }

// Weight returns a slot's weight.
func (r *Routing) Weight(slot int) float32 { return r.Weights.Float(slot/r.IDs.Cols, slot%r.IDs.Cols) }

// Expert returns the local index of a slot's expert, or -1 for an empty slot: one whose id, or what that maps to, is
// out of range. Neither the weight of an empty slot nor its row of activations has any effect, even if NaN.
func (r *Routing) Expert(slot, count int) int {
	token := slot / r.IDs.Cols
	id := r.IDs.Int(token, slot%r.IDs.Cols)
	switch {
	case id < 0 || r.Tokens.Present() && token >= r.Tokens.Int(0, 0):
		return -1
	case r.Map.Present():
		if id >= r.Map.Cols {
			return -1
		}
		id = r.Map.Int(0, id)
	case r.Mask.Present():
		if id >= r.Mask.Cols || r.Mask.Int(0, id) == 0 {
			return -1
		}
		for other := range id {
			if r.Mask.Int(0, other) == 0 {
				id--
			}
		}
	}
	if id < 0 || id >= count {
		return -1
	}
	return id
}

// GroupedGemm multiplies each slot's row of X by its expert: Out[slot] = Gate(p * global * x @ W[e]^T + bias[e]).
// The rows of empty slots are zero.
type GroupedGemm struct {
	X        Matrix // floats [M, K], or [M*T, K] if XPerSlot; any strides
	XPerSlot bool
	// QuantizeX rounds X to MXFP4 (RCeil) first. W is then MXFP4.
	QuantizeX bool
	W         Stack
	Routing   Routing
	// Weighted makes p the slot's weight. Otherwise p is 1, and Routing.Weights may be absent.
	Weighted  bool
	Gate      Gate
	Precision Precision
	Out       Matrix // contiguous [M*T, Gate.Columns(N)], of X's type
}

// XRow returns the row of X that a slot reads.
func (g *GroupedGemm) XRow(slot int) int {
	if g.XPerSlot {
		return slot
	}
	return slot / g.Routing.IDs.Cols
}

// Slot is the reference for one row of Out.
func (g *GroupedGemm) Slot(slot int) {
	expert := g.Routing.Expert(slot, g.W.Count)
	if expert < 0 {
		clear(g.Out.From(slot, 0)[:g.Out.Cols*g.Out.DType.Bytes()])
		return
	}
	one := g.W.Epilogue(expert, g.Gate)
	one.X, one.Out = Operand{Rows: 1, K: g.W.K, Data: g.X.Repeated(g.XRow(slot))}, g.Out.Repeated(slot)
	if g.Weighted {
		one.Alpha = g.Routing.Weight(slot)
	}
	if g.QuantizeX {
		quantize, packed := one.Quantized(make([]byte, one.QuantizedBytes()))
		quantize.Rounding = RCeil
		quantize.Row(0)
		one = packed
	}
	firstRow, firstK := g.W.Origin(expert)
	for column := range g.Out.Cols {
		one.Finish(0, column, func(row int) (sum float64) {
			for k := range g.W.K {
				sum += one.X.Value(0, k) * g.W.All.Value(firstRow+row, firstK+k)
			}
			return sum
		})
	}
}

// Experts is a whole layer of experts. For each slot of a token x, with expert e and weight p,
//
//	h = Gate(x @ Up[e]^T + bias)    y = h @ Down[e]^T + bias
//
// are rounded to X's type, and Out is the sum of p * y, taken in float32 in the order of the slots.
type Experts struct {
	X Matrix // floats [M, H]; any strides
	// Up is [2I, H] for each expert, or [I, H] unless the Gate is Paired. Down is [H, I], and has at most one global
	// scale for each expert. They have the same Count, format and shuffling.
	Up, Down Stack
	Routing  Routing
	Gate     Gate
	// QuantizeX rounds both x and h to MXFP4 (RCeil). The weights are then MXFP4.
	QuantizeX bool
	// WeighFirst moves p from the sum onto x @ Up[e]^T, before its bias.
	WeighFirst bool
	Precision  Precision
	Out        Matrix // contiguous [M, H], of X's type
}

// HiddenBytes is the size of h for all slots.
func (e *Experts) HiddenBytes() int { return e.Routing.Slots() * e.Down.K * e.X.DType.Bytes() }

// SlotBytes is the size of y for all slots.
func (e *Experts) SlotBytes() int { return e.Routing.Slots() * e.Down.N * e.X.DType.Bytes() }

// Products returns the layer's two products, which write h to hidden and y to slots: see HiddenBytes and SlotBytes.
func (e *Experts) Products(hidden, slots []byte) (first, second GroupedGemm) {
	first = GroupedGemm{
		X: e.X, QuantizeX: e.QuantizeX, W: e.Up, Routing: e.Routing, Weighted: e.WeighFirst, Gate: e.Gate,
		Out: NewMatrix(hidden, e.X.DType, e.Routing.Slots(), e.Down.K), Precision: e.Precision,
	}
	second = GroupedGemm{
		X: first.Out, XPerSlot: true, QuantizeX: e.QuantizeX, W: e.Down, Routing: e.Routing,
		Out: NewMatrix(slots, e.X.DType, e.Routing.Slots(), e.Down.N), Precision: e.Precision,
	}
	return first, second
}

// Run is the reference.
func (e *Experts) Run() {
	first, second := e.Products(make([]byte, e.HiddenBytes()), make([]byte, e.SlotBytes()))
	for token := range e.Out.Rows {
		sums := make([]float32, e.Out.Cols)
		for slot := token * e.Routing.IDs.Cols; slot < (token+1)*e.Routing.IDs.Cols; slot++ {
			if e.Routing.Expert(slot, e.Up.Count) < 0 {
				continue
			}
			first.Slot(slot)
			second.Slot(slot)
			for column := range sums {
				sums[column] += e.SumWeight(slot) * second.Out.Float(slot, column)
			}
		}
		for column, sum := range sums {
			e.Out.SetFloat(token, column, float64(sum))
		}
	}
}

// SumWeight returns the factor of a slot's y in the sum.
func (e *Experts) SumWeight(slot int) float32 {
	if e.WeighFirst {
		return 1
	}
	return e.Routing.Weight(slot)
}
