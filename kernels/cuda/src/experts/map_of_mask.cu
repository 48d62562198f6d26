// Turns a mask of the experts that are held here into their local indices, with -1 for the others. One CTA runs.
#include "common/matrix.cuh"
#include "common/reduce.cuh"

struct Params {
  Matrix mask;
  int* indices;
};

extern "C" __global__ void __launch_bounds__(256) map_of_mask(const __grid_constant__ Params p) {
  beginKernel();
  u32 count = 0;
  for_rolled (u32 expert = threadIdx.x; expert - threadIdx.x < p.mask.cols; expert += blockDim.x) {
    bool held = expert < p.mask.cols && p.mask.at<int>(0, expert) != 0;
    u32 index = sumBefore(held, count);
    if (expert < p.mask.cols) p.indices[expert] = held ? int(index) : -1;
  }
}
