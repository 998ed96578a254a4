// A transformer's residual sum and the layer norm after it, on float16 tokens. A warp holds one token.
#include "device.cuh"
#include "launch.cuh"

namespace wsseg {
namespace {

constexpr int kThreads = 128, kV = kWidth<__half>;

// Adds `update * scale` into `sums` unless `update` is null, and normalises into `normed` unless that is null.
template <int kAccesses>
__global__ void __launch_bounds__(kThreads)
    add_and_norm_kernel(int64_t count, int width, const __half* __restrict__ tokens,
                        const __half* __restrict__ update, const float* __restrict__ scale, __half* sums,
                        const float* __restrict__ weight, const float* __restrict__ bias, float eps,
                        __half* normed) {
  const int64_t token = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / kWarp;
  if (token >= count) return;
  const int64_t start = token * width;
  const int first = threadIdx.x % kWarp * kV;

  Vec<__half, kV> values[kAccesses] = {}, updates[kAccesses] = {};
#pragma unroll
  for (int access = 0, at = first; access < kAccesses; ++access, at += kWarp * kV) {
    if (at < width) values[access] = load<kV>(tokens + start + at);
    if (at < width && update) updates[access] = load<kV>(update + start + at);
  }
  float total = 0;
#pragma unroll
  for (int access = 0, at = first; access < kAccesses; ++access, at += kWarp * kV) {
    if (at < width && update) {
      const Vec<float, kV> scales = load<kV>(scale + at);
#pragma unroll
      for (int i = 0; i < kV; ++i) {
        values[access][i] = float(values[access][i]) + float(updates[access][i]) * scales[i];
      }
      store(sums + start + at, values[access]);
    }
#pragma unroll
    for (int i = 0; i < kV; ++i) total += float(values[access][i]);
  }
  if (!normed) return;

  const float mean = warp_sum(total) / width;
  float squares = 0;
#pragma unroll
  for (int access = 0, at = first; access < kAccesses; ++access, at += kWarp * kV) {
#pragma unroll
    for (int i = 0; i < kV; ++i) {
      const float offset = at < width ? float(values[access][i]) - mean : 0;
      squares += offset * offset;
    }
  }
  const float inverse = rsqrtf(warp_sum(squares) / width + eps);
#pragma unroll
  for (int access = 0, at = first; access < kAccesses; ++access, at += kWarp * kV) {
    if (at >= width) break;
    const Vec<float, kV> weights = load<kV>(weight + at);
    Vec<float, kV> results = load<kV>(bias + at);
#pragma unroll
    for (int i = 0; i < kV; ++i) results[i] += (float(values[access][i]) - mean) * inverse * weights[i];
    store(normed + start + at, results);
  }
}

// `width` is a multiple of 8, up to 1,536.
void add_and_norm(cudaStream_t stream, int64_t count, int width, const __half* tokens, const __half* update,
                  const float* scale, __half* sums, const float* weight, const float* bias, float eps,
                  __half* normed) {
  launch(width <= 3 * kWarp * kV ? add_and_norm_kernel<3> : add_and_norm_kernel<6>,
         grid_for(ceil_div(count * kWarp, kThreads)), kThreads, 0, stream, count, width, tokens, update, scale,
         sums, weight, bias, eps, normed);
}

}  // namespace

WSSEG_EXPORT(add_and_norm)

}  // namespace wsseg
