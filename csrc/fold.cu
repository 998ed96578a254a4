// Folds a layer norm's affine step, or a layer scale, into a linear layer. wsseg/ops/fold.py has the arithmetic.
#include "rows.cuh"

namespace wsseg {
namespace {

constexpr int kV = kWidth<float>;

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    fold_norm_kernel(int64_t rows, int width, const float* __restrict__ weight, const float* __restrict__ bias,
                     const float* __restrict__ gain, const float* __restrict__ shift, T* __restrict__ new_weight,
                     float* __restrict__ new_bias) {
  const int64_t row = first_row();
  if (row >= rows) return;
  float product = 0;
#pragma unroll 6
  for (int at = lane() * kV; at < width; at += kWarp * kV) {
    auto weights = load<kV>(weight + row * width + at);
    const auto gains = load<kV>(gain + at), shifts = load<kV>(shift + at);
#pragma unroll
    for (int i = 0; i < kV; ++i) product += weights[i] * shifts[i], weights[i] *= gains[i];
    store(new_weight + row * width + at, weights);
  }
  product = warp_sum(product);
  if (lane() == 0) new_bias[row] = bias[row] + product;
}

// `partials` is (2, parts, width): for the gain, then for the shift.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    fold_norm_backward_kernel(int64_t rows, int width, const T* __restrict__ new_weight_grad,
                              const float* __restrict__ new_bias_grad, const float* __restrict__ weight,
                              const float* __restrict__ gain, const float* __restrict__ shift,
                              float* __restrict__ weight_grad, float* __restrict__ partials) {
  const int column = strip_column<kV>();
  Vec<float, kV> gain_grads = {}, shift_grads = {};
  for (int64_t row = first_row(); row < rows && column < width; row += row_step()) {
    const int64_t at = row * width + column;
    const auto weights = load<kV>(weight + at), gains = load<kV>(gain + column), shifts = load<kV>(shift + column);
    const float bias_grad = new_bias_grad[row];
    auto grads = convert<float>(load<kV>(new_weight_grad + at));
#pragma unroll
    for (int i = 0; i < kV; ++i) {
      gain_grads[i] += grads[i] * weights[i];
      shift_grads[i] += bias_grad * weights[i];
      grads[i] = grads[i] * gains[i] + bias_grad * shifts[i];
    }
    store(weight_grad + at, grads);
  }
  store_column_sums(partials, width, column, gain_grads);
  store_column_sums(partials + int64_t(gridDim.x) * width, width, column, shift_grads);
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    fold_scale_kernel(int64_t rows, int width, const float* __restrict__ weight, const float* __restrict__ bias,
                      const float* __restrict__ scale, T* __restrict__ new_weight, float* __restrict__ new_bias) {
  const int64_t row = first_row();
  if (row >= rows) return;
  const float factor = scale[row];
#pragma unroll 6
  for (int at = lane() * kV; at < width; at += kWarp * kV) {
    auto weights = load<kV>(weight + row * width + at);
#pragma unroll
    for (int i = 0; i < kV; ++i) weights[i] *= factor;
    store(new_weight + row * width + at, weights);
  }
  if (lane() == 0) new_bias[row] = bias[row] * factor;
}

template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    fold_scale_backward_kernel(int64_t rows, int width, const T* __restrict__ new_weight_grad,
                               const float* __restrict__ new_bias_grad, const float* __restrict__ weight,
                               const float* __restrict__ bias, const float* __restrict__ scale,
                               float* __restrict__ weight_grad, float* __restrict__ bias_grad,
                               float* __restrict__ scale_grad) {
  const int64_t row = first_row();
  if (row >= rows) return;
  const float factor = scale[row];
  float product = 0;
#pragma unroll 6
  for (int at = lane() * kV; at < width; at += kWarp * kV) {
    const auto weights = load<kV>(weight + row * width + at);
    auto grads = convert<float>(load<kV>(new_weight_grad + row * width + at));
#pragma unroll
    for (int i = 0; i < kV; ++i) product += grads[i] * weights[i], grads[i] *= factor;
    store(weight_grad + row * width + at, grads);
  }
  product = warp_sum(product);
  if (lane() != 0) return;
  bias_grad[row] = new_bias_grad[row] * factor;
  scale_grad[row] = product + new_bias_grad[row] * bias[row];
}

void fold_norm(cudaStream_t stream, Dtype dtype, int64_t rows, int width, const float* weight, const float* bias,
               const float* gain, const float* shift, void* new_weight, float* new_bias) {
  dispatch_half(dtype, [&](auto type) {
    launch(fold_norm_kernel<typename decltype(type)::type>, blocks_for_rows(rows), kRowThreads, 0, stream, rows, width,
           weight, bias, gain, shift, new_weight, new_bias);
  });
}

void fold_norm_backward(cudaStream_t stream, Dtype dtype, int64_t rows, int width, int parts, float* partials,
                        const void* new_weight_grad, const float* new_bias_grad, const float* weight,
                        const float* gain, const float* shift, float* weight_grad) {
  dispatch_half(dtype, [&](auto type) {
    launch(fold_norm_backward_kernel<typename decltype(type)::type>, strips<kV>(parts, width), kRowThreads, 0, stream,
           rows, width, new_weight_grad, new_bias_grad, weight, gain, shift, weight_grad, partials);
  });
}

void fold_scale(cudaStream_t stream, Dtype dtype, int64_t rows, int width, const float* weight, const float* bias,
                const float* scale, void* new_weight, float* new_bias) {
  dispatch_half(dtype, [&](auto type) {
    launch(fold_scale_kernel<typename decltype(type)::type>, blocks_for_rows(rows), kRowThreads, 0, stream, rows,
           width, weight, bias, scale, new_weight, new_bias);
  });
}

void fold_scale_backward(cudaStream_t stream, Dtype dtype, int64_t rows, int width, const void* new_weight_grad,
                         const float* new_bias_grad, const float* weight, const float* bias, const float* scale,
                         float* weight_grad, float* bias_grad, float* scale_grad) {
  dispatch_half(dtype, [&](auto type) {
    launch(fold_scale_backward_kernel<typename decltype(type)::type>, blocks_for_rows(rows), kRowThreads, 0, stream,
           rows, width, new_weight_grad, new_bias_grad, weight, bias, scale, weight_grad, bias_grad, scale_grad);
  });
}

}  // namespace

WSSEG_EXPORT(fold_norm)
WSSEG_EXPORT(fold_norm_backward)
WSSEG_EXPORT(fold_scale)
WSSEG_EXPORT(fold_scale_backward)

}  // namespace wsseg
