// quant.Activation and quant.Gate.
#pragma once
#include "common/ptx.cuh"

INLINE float timesSigmoid(float v, float z) { return __fdividef(v, 1.0f + __expf(-z)); }

template <int ACTIVATION> INLINE float activate(float v) {
  if constexpr (ACTIVATION == GELU) return 0.5f * v * erfcf(-0.70710678f * v);
  return timesSigmoid(v, ACTIVATION == SILU ? v : v * (1.59576912f + 0.0713548163f * v * v));
}

// Whether a gate value needs an up value.
template <int ACTIVATION> constexpr bool IS_PAIRED = ACTIVATION != NO_ACTIVATION && ACTIVATION != SQUARED_RELU;

struct Gate {
  float limit, alpha;  // the first is infinite for none

  template <int ACTIVATION> INLINE float apply(float gate, float up) const {
    if constexpr (ACTIVATION == NO_ACTIVATION) return gate;
    if constexpr (ACTIVATION == SQUARED_RELU) return maxOrNaN(gate, 0) * maxOrNaN(gate, 0);
    gate = minOrNaN(gate, limit), up = minOrNaN(maxOrNaN(up, -limit), limit);
    if constexpr (ACTIVATION == CLAMPED_SWIGLU) return timesSigmoid(gate, alpha * gate) * (up + 1);
    return activate<ACTIVATION>(gate) * up;
  }
};
