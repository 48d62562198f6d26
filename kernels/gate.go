package kernels

import (
	"math"

	"aiter_go/quant"
)

var (
	activations = []string{
		quant.NoActivation: "none", quant.SiLU: "silu", quant.GELU: "gelu", quant.GELUTanh: "gelu_tanh",
		quant.ClampedSwiGLU: "clamped_swiglu", quant.SquaredReLU: "relu2",
	}
	pairings = []string{quant.Halves: "halves", quant.Runs16: "runs16", quant.Alternate: "alternate"}
)

// swigluLimit is gpt-oss's, and holds for ClampedSwiGLU unless another is given.
const swigluLimit = 7

// OptionalReal is a float that may be None.
type OptionalReal struct {
	Value   float64
	Present bool
}

// Gate describes a quant.Gate.
type Gate struct {
	Activation, Pairing string
	Limit               OptionalReal
	Alpha               float64
}

// over checks the gate for n rows of the weights q. Two global scales need gate and up rows, whatever the activation.
func (g *Gate) over(q *Tensor, n int, twoGlobals bool) quant.Gate {
	gate := quant.Gate{
		Activation: quant.Activation(choose("activation", g.Activation, activations)),
		Pairing:    quant.Pairing(choose("pairing", g.Pairing, pairings)),
	}
	if gate.Activation == quant.ClampedSwiGLU {
		if gate.Limit, gate.Alpha = swigluLimit, float32(g.Alpha); !(math.Abs(g.Alpha) <= math.MaxFloat32) {
			refuse("alpha is %g, expected a finite number", g.Alpha)
		}
	}
	if g.Limit.Present {
		if gate.Limit = float32(g.Limit.Value); !gate.Paired() {
			refuse("limit is %g, expected None with the activation %q", g.Limit.Value, g.Activation)
		} else if !(gate.Limit > 0) {
			refuse("limit is %g, expected a positive number or None", g.Limit.Value)
		}
	}
	if (gate.Paired() || twoGlobals) && n > 0 && (n%2 != 0 || n/2%gate.Pairing.Run(n) != 0) {
		refuse("%v of shape %v has N = %d, expected gate and up rows in whole pairs of %q",
			q.name, shape(q.Shape), n, g.Pairing)
	}
	return gate
}
