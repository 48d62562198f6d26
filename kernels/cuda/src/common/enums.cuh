// The values that Go and CUDA share. source.go asserts them at the end of every kernel.
#pragma once

enum DType { U8, BF16, F16, F32, I32, I64, E4M3 };

// An access is a DType, plus VECTOR if rows are contiguous, aligned and a multiple of 8 values long.
constexpr int VECTOR = 8;

enum Format { DENSE, MXFP4, NVFP4, AWQ };

// Where the codes or scales of an FP4 operand lie. A strided shuffled tensor costs a division for each byte.
enum Layout { PLAIN, SHUFFLED, SHUFFLED_STRIDED };

enum RoundingMode { RCEIL = 1, EVEN };
enum Activation { NO_ACTIVATION, SILU, GELU, GELU_TANH, CLAMPED_SWIGLU, SQUARED_RELU };
enum Schedule { BATCHED, SORTED, PER_SLOT };
enum Pairing { HALVES, RUNS_16, ALTERNATE };

#define CHECK_FIELD(NAME, OFFSET, BYTES)                                                           \
  static_assert(__INTADDR__(&((Params*)0)->NAME) == OFFSET && sizeof(((Params*)0)->NAME) == BYTES, \
                "Go and CUDA disagree on " #NAME)
