// What lies between a transformer's matrix products. wsseg/ops/tokens.py has the arithmetic.
#include "rows.cuh"

namespace wsseg {
namespace {

// A warp holds a whole token in registers, of up to kNarrow or kWide channels.
constexpr int kNarrow = 768, kWide = 1536;

template <typename Stream, typename T, int kMost>
__global__ void __launch_bounds__(kRowThreads, kMost == kNarrow ? 3 : 1)
    add_and_norm_kernel(int64_t rows, int width, const Stream* __restrict__ tokens, const T* __restrict__ update,
                        const float* __restrict__ bias, float eps, Stream* __restrict__ sums, T* __restrict__ normed,
                        float* __restrict__ inverses) {
  constexpr int kV = kWidth<Stream>, kStep = kWarp * kV, kAccesses = kMost / kStep;
  const int64_t row = first_row(), start = row * width;
  if (row >= rows) return;

  Vec<Stream, kV> olds[kAccesses] = {};
  Vec<T, kV> updates[kAccesses] = {};
#pragma unroll
  for (int access = 0, at = lane() * kV; access < kAccesses; ++access, at += kStep) {
    if (at < width) olds[access] = load<kV>(tokens + start + at), updates[access] = load<kV>(update + start + at);
  }
  Vec<float, kV> values[kAccesses] = {};
  float total = 0;
#pragma unroll
  for (int access = 0, at = lane() * kV; access < kAccesses; ++access, at += kStep) {
    if (at >= width) continue;
    values[access] = load<kV>(bias + at);
#pragma unroll
    for (int i = 0; i < kV; ++i) total += values[access][i] += float(olds[access][i]) + float(updates[access][i]);
    store(sums + start + at, values[access]);
  }
  const float mean = warp_sum(total) / width;
  float squares = 0;
#pragma unroll
  for (int access = 0, at = lane() * kV; access < kAccesses; ++access, at += kStep) {
#pragma unroll
    for (int i = 0; i < kV; ++i) {
      values[access][i] = at < width ? values[access][i] - mean : 0;
      squares += values[access][i] * values[access][i];
    }
  }
  const float inverse = rsqrtf(warp_sum(squares) / width + eps);
  if (lane() == 0) inverses[row] = inverse;
#pragma unroll
  for (int access = 0, at = lane() * kV; access < kAccesses; ++access, at += kStep) {
#pragma unroll
    for (int i = 0; i < kV; ++i) values[access][i] *= inverse;
    if (at < width) store(normed + start + at, values[access]);
  }
}

// The tokens, the update and the bias share one gradient: as it is, rounded, and summed over rows.
template <typename T, int kMost>
__global__ void __launch_bounds__(kRowThreads, kMost == kNarrow ? 2 : 1)
    add_and_norm_backward_kernel(int64_t rows, int width, const float* __restrict__ sums_grad,
                                 const T* __restrict__ normed_grad, const T* __restrict__ normed,
                                 const float* __restrict__ inverses, float* __restrict__ tokens_grad,
                                 T* __restrict__ update_grad, float* __restrict__ partials) {
  constexpr int kV = kWidth<float>, kStep = kWarp * kV, kAccesses = kMost / kStep;
  Vec<float, kV> bias_grads[kAccesses] = {};
  for (int64_t row = first_row(); row < rows; row += row_step()) {
    const int64_t start = row * width;
    const float inverse = inverses[row];
    Vec<float, kV> results[kAccesses] = {};
    Vec<T, kV> grads[kAccesses] = {}, values[kAccesses] = {};
#pragma unroll
    for (int access = 0, at = lane() * kV; access < kAccesses; ++access, at += kStep) {
      if (at >= width) continue;
      grads[access] = load<kV>(normed_grad + start + at);
      values[access] = load<kV>(normed + start + at);
      results[access] = load<kV>(sums_grad + start + at);
    }
    float total = 0, product = 0;
#pragma unroll
    for (int access = 0; access < kAccesses; ++access) {
#pragma unroll
      for (int i = 0; i < kV; ++i) {
        total += float(grads[access][i]);
        product += float(grads[access][i]) * float(values[access][i]);
      }
    }
    const float mean = warp_sum(total) / width, along = warp_sum(product) / width;
#pragma unroll
    for (int access = 0, at = lane() * kV; access < kAccesses; ++access, at += kStep) {
      if (at >= width) continue;
#pragma unroll
      for (int i = 0; i < kV; ++i) {
        results[access][i] += inverse * (float(grads[access][i]) - mean - float(values[access][i]) * along);
        bias_grads[access][i] += results[access][i];
      }
      store(tokens_grad + start + at, results[access]);
      store(update_grad + start + at, results[access]);
    }
  }
#pragma unroll
  for (int access = 0, at = lane() * kV; access < kAccesses; ++access, at += kStep) {
    store_column_sums(partials, width, at, bias_grads[access]);
  }
}

// Writes the GELU of `hidden`, and turns `grad`, the gradient by that, into the gradient by `hidden`.
// The tanh form of GELU is x * sigmoid(x * (kLinear + kCubic * x^2)).
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    gelu_backward_kernel(int64_t rows, int width, const T* __restrict__ hidden, T* __restrict__ activated,
                         T* __restrict__ grad, float* __restrict__ partials) {
  constexpr int kV = kWidth<T>;
  constexpr float kLinear = 1.5957691216f, kCubic = 0.044715f * kLinear;
  const int column = strip_column<kV>();
  Vec<float, kV> sums = {};
  for (int64_t row = first_row(); row < rows && column < width; row += row_step()) {
    const int64_t at = row * width + column;
    auto values = convert<float>(load<kV>(hidden + at)), grads = convert<float>(load<kV>(grad + at));
#pragma unroll
    for (int i = 0; i < kV; ++i) {
      const float x = values[i], gate = sigmoid(x * (kLinear + kCubic * x * x));
      values[i] = x * gate;
      grads[i] *= gate + values[i] * (1 - gate) * (kLinear + 3 * kCubic * x * x);
      sums[i] += grads[i];
    }
    store(activated + at, values);
    store(grad + at, grads);
  }
  store_column_sums(partials, width, column, sums);
}

// Puts three matrices of `width / 3` columns side by side, and sums the columns.
template <typename T>
__global__ void __launch_bounds__(kRowThreads)
    join_three_kernel(int64_t rows, int width, const T* __restrict__ first, const T* __restrict__ second,
                      const T* __restrict__ third, T* __restrict__ joined, float* __restrict__ partials) {
  constexpr int kV = kWidth<T>;
  const int column = strip_column<kV>(), each = width / 3;
  const T* source = (column < each ? first : column < 2 * each ? second : third) + column % each;
  Vec<float, kV> sums = {};
#pragma unroll 4
  for (int64_t row = first_row(); row < rows && column < width; row += row_step()) {
    const Vec<T, kV> values = load<kV>(source + row * each);
#pragma unroll
    for (int i = 0; i < kV; ++i) sums[i] += float(values[i]);
    store(joined + row * width + column, values);
  }
  store_column_sums(partials, width, column, sums);
}

// The tokens are float32 where `is_wide`, and otherwise of the update's `dtype`.
void add_and_norm(cudaStream_t stream, Dtype dtype, int64_t rows, int width, bool is_wide, const void* tokens,
                  const void* update, const float* bias, float eps, void* sums, void* normed, float* inverses) {
  dispatch_half(dtype, [&](auto type) {
    dispatch(is_wide, [&](auto wide) {
      using T = typename decltype(type)::type;
      using Stream = std::conditional_t<decltype(wide)::value, float, T>;
      launch(width <= kNarrow ? add_and_norm_kernel<Stream, T, kNarrow> : add_and_norm_kernel<Stream, T, kWide>,
             blocks_for_rows(rows), kRowThreads, 0, stream, rows, width, tokens, update, bias, eps, sums, normed,
             inverses);
    });
  });
}

// Here and below, `partials` is (parts, width).
void add_and_norm_backward(cudaStream_t stream, Dtype dtype, int64_t rows, int width, int parts, float* partials,
                           const float* sums_grad, const void* normed_grad, const void* normed,
                           const float* inverses, float* tokens_grad, void* update_grad) {
  dispatch_half(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    launch(width <= kNarrow ? add_and_norm_backward_kernel<T, kNarrow> : add_and_norm_backward_kernel<T, kWide>, parts,
           kRowThreads, 0, stream, rows, width, sums_grad, normed_grad, normed, inverses, tokens_grad, update_grad,
           partials);
  });
}

void gelu_backward(cudaStream_t stream, Dtype dtype, int64_t rows, int width, int parts, float* partials,
                   const void* hidden, void* activated, void* grad) {
  dispatch_half(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    launch(gelu_backward_kernel<T>, strips<kWidth<T>>(parts, width), kRowThreads, 0, stream, rows, width, hidden,
           activated, grad, partials);
  });
}

void join_three(cudaStream_t stream, Dtype dtype, int64_t rows, int width, int parts, float* partials,
                const void* first, const void* second, const void* third, void* joined) {
  dispatch_half(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    launch(join_three_kernel<T>, strips<kWidth<T>>(parts, width), kRowThreads, 0, stream, rows, width, first, second,
           third, joined, partials);
  });
}

}  // namespace

WSSEG_EXPORT(add_and_norm)
WSSEG_EXPORT(add_and_norm_backward)
WSSEG_EXPORT(gelu_backward)
WSSEG_EXPORT(join_three)

}  // namespace wsseg
