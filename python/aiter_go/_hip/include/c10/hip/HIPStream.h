// The names of torch's builds for ROCm.
#pragma once

#include <c10/cuda/CUDAStream.h>
#include <hip/hip_runtime_api.h>

namespace c10::hip {
using HIPStream = cuda::CUDAStream;
inline HIPStream getCurrentHIPStream(DeviceIndex device = -1) { return cuda::getCurrentCUDAStream(device); }
inline HIPStream getCurrentHIPStreamMasqueradingAsCUDA(DeviceIndex device = -1) { return getCurrentHIPStream(device); }
}  // namespace c10::hip

namespace at::hip {
using namespace c10::hip;
}
