package quant

import "math"

// Activation is the function that follows a product. Below, g is a gate value and u its up value.
type Activation int

const (
	NoActivation  Activation = iota
	SiLU                     // g * sigmoid(g) * u
	GELU                     // g * Phi(g) * u, with erf
	GELUTanh                 // the same with the usual approximation of Phi
	ClampedSwiGLU            // gpt-oss's g * sigmoid(Alpha * g) * (u + 1)
	SquaredReLU              // max(g, 0)^2, which has no up value
)

// Apply evaluates SiLU, GELU or GELUTanh of a gate value.
func (a Activation) Apply(v float32) float32 { return float32(a.apply(float64(v))) }

func (a Activation) apply(x float64) float64 {
	switch a {
	case GELU:
		return x / 2 * math.Erfc(-x/math.Sqrt2)
	case GELUTanh:
		return x / (1 + math.Exp(-2*math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x)))
	default:
		return x / (1 + math.Exp(-x))
	}
}

// Pairing says which of the N rows of joined weights are gate rows, and which up row goes with each.
type Pairing int

const (
	Halves    Pairing = iota // N/2 gate rows, then N/2 up rows
	Runs16                   // 16 gate rows, their 16 up rows, and so on; N is a multiple of 32
	Alternate                // a gate row, its up row, and so on
)

// Run is the number of gate rows that follow each other in n rows, and so the distance to their up rows.
func (p Pairing) Run(n int) int {
	switch p {
	case Runs16:
		return 16
	case Alternate:
		return 1
	default:
		return n / 2
	}
}

// Gate is the activation of an epilogue. The zero Gate leaves every column as it is.
type Gate struct {
	Activation Activation
	// Pairing also tells gate rows from up rows for a pair of global scales, whatever the Activation.
	Pairing Pairing
	// Limit, if above 0, first clamps g to at most Limit, and u to [-Limit, Limit]. NaN stays NaN.
	// It is 0 unless the Gate is Paired.
	Limit float32
	Alpha float32 // of ClampedSwiGLU
}

// Paired reports whether two rows of weights give one column.
func (g Gate) Paired() bool { return g.Activation != NoActivation && g.Activation != SquaredReLU }

// Columns is the width of the result of n rows of weights.
func (g Gate) Columns(n int) int {
	if g.Paired() {
		return n / 2
	}
	return n
}

// Rows returns those of the n rows of weights that give a column. They are one and the same unless the Gate is Paired.
func (g Gate) Rows(column, n int) (gate, up int) {
	if !g.Paired() {
		return column, column
	}
	run := g.Pairing.Run(n)
	gate = column/run*2*run + column%run
	return gate, gate + run
}

// Apply evaluates the activation.
func (g Gate) Apply(gate, up float64) float64 {
	if limit := float64(g.Limit); limit > 0 {
		gate, up = min(gate, limit), min(max(up, -limit), limit)
	}
	switch g.Activation {
	case NoActivation:
		return gate
	case SquaredReLU:
		return max(gate, 0) * max(gate, 0)
	case ClampedSwiGLU:
		return gate / (1 + math.Exp(-float64(g.Alpha)*gate)) * (up + 1)
	default:
		return g.Activation.apply(gate) * up
	}
}

// GlobalOf returns the global scale of a row of W.
func (g *Gemm) GlobalOf(row int) float32 {
	switch {
	case g.Global.Cols <= 1:
		return globalScale(&g.Global)
	case g.Global.Cols == g.W.Rows:
		return g.Global.Float(0, row)
	default: // the pair of a Stack's Epilogue
		return g.Global.Float(0, row/g.Gate.Pairing.Run(g.W.Rows)%2)
	}
}

// Finish is the epilogue: it scales sums of products, adds the bias, applies the Gate and stores one element of Out,
// rounded once. It asks sum for each row of W that gives the column.
func (g *Gemm) Finish(m, column int, sum func(row int) float64) {
	biased := func(row int) float64 {
		v := sum(row) * float64(g.Alpha) * float64(g.GlobalOf(row))
		if g.Bias.Present() {
			v += float64(g.Beta) * float64(g.Bias.Float(m, row))
		}
		return v
	}
	gateRow, upRow := g.Gate.Rows(column, g.W.Rows)
	gate, up := biased(gateRow), 0.0
	if g.Gate.Paired() {
		up = biased(upRow)
	}
	g.Out.SetFloat(m, column, g.Gate.Apply(gate, up))
}
