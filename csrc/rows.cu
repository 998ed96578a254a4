// The second step of a sum over rows. torch's own takes three times as long on so little.
#include "rows.cuh"

namespace wsseg {
namespace {

__global__ void __launch_bounds__(kRowThreads)
    add_parts_kernel(int parts, int width, const float* __restrict__ partials, float* __restrict__ totals) {
  const int column = strip_column<1>();
  partials += int64_t(blockIdx.z) * parts * width;
  Vec<float, 1> sum = {};
  if (column < width) {
#pragma unroll 16
    for (int part = threadIdx.x / kWarp; part < parts; part += kRowWarps) sum[0] += partials[part * width + column];
  }
  store_column_sums(totals + blockIdx.z * width, width, column, sum);
}

// (sums, parts, width) -> (sums, width)
void add_parts(cudaStream_t stream, int sums, int parts, int width, const float* partials, float* totals) {
  launch(add_parts_kernel, dim3(1, ceil_div(width, kWarp), sums), kRowThreads, 0, stream, parts, width, partials,
         totals);
}

}  // namespace

WSSEG_EXPORT(add_parts)

}  // namespace wsseg
