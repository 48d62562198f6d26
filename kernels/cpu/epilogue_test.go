//go:build unix

package cpu

import (
	"math"
	"testing"

	"aiter_go/quant"
)

func TestActivationsOfEveryBF16Gate(t *testing.T) {
	eachCase(t, 1, func(m *maker) {
		w, gates, got := &worker{call: newCall(oneThread)}, make([]float32, 1<<16), make([]float32, 1<<16)
		ups := make([]float32, len(gates))
		for i := range gates {
			gates[i], ups[i] = quant.DecodeBF16(uint16(i)), oneOf(m, 0.5, -0.75, 9, -9, float32(math.NaN()))
		}
		for _, gate := range []quant.Gate{
			{Activation: quant.SiLU}, {Activation: quant.GELUTanh}, {Activation: quant.ClampedSwiGLU, Limit: 7, Alpha: 1.702},
		} {
			w.activate(&gate, got, gates, ups)
			for i, g := range gates {
				want := float32(gate.Apply(float64(g), float64(ups[i])))
				// Far below zero, the argument's own rounding grows with it, but the result is tiny.
				allowed := 0x1p-20*max(want, -want) + 0x1p-26*min(max(g, -g), 1) + 0x1p-140
				if finite(want) != finite(got[i]) || finite(want) && max(got[i]-want, want-got[i]) > allowed {
					m.Fatalf("%v of %g and %g: got %g, want %g", gate, g, ups[i], got[i], want)
				}
			}
		}
	})
}
