"""A script for AMD's cards with a HIP kernel of its own: a vector times MXFP4 weights. It needs a GPU and nvcc.

python -m aiter_go run examples/inline_hip.py
"""

import os

import torch
from aiter.ops.triton.quant import dynamic_mxfp4_quant
from aiter.utility.fp4_utils import e8m0_to_f32, mxfp4_to_f32
from torch.utils.cpp_extension import load_inline

os.environ.setdefault("CXX", "clang++")

DECLARATION = "torch::Tensor gemv(torch::Tensor x, torch::Tensor codes, torch::Tensor scales);"
SOURCE = r"""
#include <c10/hip/HIPStream.h>
#include <hip/hip_bf16.h>
#include <hip/hip_runtime.h>

constexpr int LANES = 32;  // half a wavefront, or a whole warp
__constant__ float E2M1[16] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6};

// One block for each row of the weights.
__global__ void multiply(const __hip_bfloat16* x, const uint8_t* codes, const uint8_t* scales, float* y, int k) {
  size_t start = size_t(blockIdx.x) * k;
  float sum = 0;
  for (int i = threadIdx.x; i < k; i += LANES) {
    int code = codes[(start + i) / 2] >> i % 2 * 4 & 15;
    sum += float(x[i]) * ldexpf(E2M1[code], scales[(start + i) / 32] - 127);
  }
  for (int other = LANES / 2; other > 0; other /= 2) sum += __shfl_xor(sum, other);
  if (threadIdx.x == 0) y[blockIdx.x] = sum;
}

torch::Tensor gemv(torch::Tensor x, torch::Tensor codes, torch::Tensor scales) {
  torch::Tensor y = torch::empty({codes.size(0)}, x.options().dtype(torch::kFloat32));
  hipStream_t stream = c10::hip::getCurrentHIPStream();
  hipLaunchKernelGGL(multiply, dim3(y.numel()), dim3(LANES), 0, stream, (const __hip_bfloat16*)x.data_ptr(),
                     codes.data_ptr<uint8_t>(), scales.data_ptr<uint8_t>(), y.data_ptr<float>(), int(x.numel()));
  hipError_t error = hipGetLastError();
  TORCH_CHECK(error == hipSuccess, hipGetErrorString(error));
  return y;
}
"""


def main(n: int = 2880, k: int = 512) -> None:
    flags = ["--offload-arch=gfx950", "-std=c++20", "-O3"]
    kernel = load_inline("inline_hip", DECLARATION, SOURCE, functions=["gemv"], extra_cuda_cflags=flags)
    x = torch.randn(k, dtype=torch.bfloat16, device="cuda")
    codes, scales = dynamic_mxfp4_quant(torch.randn(n, k, device="cuda"))
    y = kernel.gemv(x, codes, scales.contiguous())
    weights = mxfp4_to_f32(codes) * e8m0_to_f32(scales).repeat_interleave(32, 1)
    torch.testing.assert_close(y.double(), weights.double() @ x.double(), rtol=0, atol=1e-3)
    print(f"the HIP kernel is right on {torch.cuda.get_device_name()}")


if __name__ == "__main__":
    main()
