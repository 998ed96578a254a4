// The balanced KL loss. wsseg/ops/kl.py says what it computes.
#include <numeric>

#include "device.cuh"
#include "launch.cuh"

namespace wsseg {
namespace {

constexpr int kThreads = 256;
constexpr int kInFlight = 4;  // Loads that a thread starts before it uses the first.
enum { kPositiveSum, kNegativeSum, kPositives, kNegatives, kTallies };

// Memory as runs in which `channels` planes alternate: a run is one plane, or in channels_last one image.
// A block takes one chunk of a run, in steps of `span` elements. The span is a multiple of the channels, so
// each of a thread's lanes stays with one plane.
struct Runs {
  int64_t count, length;
  int channels, chunks, span;
  int64_t chunk_length;

  Runs(int64_t count, int64_t length, int channels, int chunks, int width)
      : count(count), length(length), channels(channels), chunks(chunks) {
    const int period = std::lcm(channels, width);
    span = kThreads * width / period * period;
    chunk_length = ceil_div(ceil_div(length, span), std::max(chunks, 1)) * span;
  }
};

// Calls visit(offset, logits, targets) for this thread's share of a chunk.
template <int V, typename T, typename Target, typename Visit>
__device__ __forceinline__ void for_chunk(const Runs& runs, int64_t run, int chunk, const T* logits,
                                          const Target* targets, Visit visit) {
  if (int(threadIdx.x) * V >= runs.span) return;
  const int64_t start = chunk * runs.chunk_length, base = run * runs.length + start;
  const int size = int(min(runs.chunk_length, runs.length - start));
  logits += base;
  targets += base;
  for (int first = threadIdx.x * V; first < size; first += kInFlight * runs.span) {
    Vec<T, V> x[kInFlight];
    Vec<Target, V> t[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = min(first + k * runs.span, size - V);
      x[k] = load<V>(logits + at);
      t[k] = load<V>(targets + at);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = first + k * runs.span;
      if (at < size) visit(base + at, convert<Acc<T>>(x[k]), convert<Acc<T>>(t[k]));
    }
  }
}

// log(1 + e) for e in [0, 1], as the series of 2 atanh(e / (2 + e)): as exact as log1pf, at a third of the cost.
__device__ __forceinline__ float log1p_unit(float e) {
  const float z = __fdividef(e, 2.f + e), s = z * z;
  return z * (2.f + s * (2.f / 3 + s * (2.f / 5 + s * (2.f / 7 + s * (2.f / 9 + s * (2.f / 11))))));
}
__device__ __forceinline__ double log1p_unit(double e) { return log1p(e); }

__device__ __forceinline__ float x_log_x(float x) { return x * __logf(x + 1e-30f); }
__device__ __forceinline__ double x_log_x(double x) { return x == 0 ? 0 : x * log(x); }

template <bool kBernoulli, typename A>
__device__ __forceinline__ A divergence(A x, A t) {
  const A tail = log1p_unit(fast_exp(-fabs(x)));  // -log sigmoid(x) is tail + max(-x, 0)
  if (kBernoulli) return x_log_x(t) + x_log_x(1 - t) + tail + x * ((x > 0 ? A(1) : A(0)) - t);
  return x_log_x(t) + t * (tail + fmax(-x, A(0)));
}

// partials: (planes, chunks, kTallies)
template <typename T, typename Target, int V, bool kBernoulli>
__global__ void __launch_bounds__(kThreads)
    kl_tally(Runs runs, const T* __restrict__ logits, const Target* __restrict__ targets, Acc<T> ignored,
             Acc<T>* __restrict__ partials) {
  using A = Acc<T>;
  __shared__ Vec<A, kThreads * V> by_lane[kTallies];
  const int64_t run = blockIdx.x / runs.chunks;
  const int chunk = blockIdx.x % runs.chunks;
  Vec<A, V> tallies[kTallies] = {};
  for_chunk<V>(runs, run, chunk, logits, targets, [&](int64_t, Vec<A, V> x, Vec<A, V> t) {
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const A d = divergence<kBernoulli>(x[i], t[i]);
      const bool counts = t[i] != ignored, positive = t[i] > A(0.5);
      if (counts && positive) tallies[kPositiveSum][i] += d, tallies[kPositives][i] += 1;
      if (counts && !positive) tallies[kNegativeSum][i] += d, tallies[kNegatives][i] += 1;
    }
  });
#pragma unroll
  for (int k = 0; k < kTallies; ++k) store(&by_lane[k][threadIdx.x * V], tallies[k]);
  __syncthreads();
  const int lane = threadIdx.x % kWarp;
  for (int item = threadIdx.x / kWarp; item < runs.channels * kTallies; item += kThreads / kWarp) {
    const int channel = item / kTallies, k = item % kTallies;
    A sum = 0;
    for (int i = channel + lane * runs.channels; i < runs.span; i += kWarp * runs.channels) sum += by_lane[k][i];
    sum = warp_sum(sum);
    if (lane == 0) partials[((run * runs.channels + channel) * runs.chunks + chunk) * kTallies + k] = sum;
  }
}

// A warp for each plane. shares: (planes, 2), one over the count of positives and of negatives.
template <typename A>
__global__ void kl_finish(const A* __restrict__ partials, int64_t planes, int chunks, A* __restrict__ loss,
                          A* __restrict__ shares) {
  const int64_t plane = (int64_t(blockIdx.x) * kThreads + threadIdx.x) / kWarp;
  if (plane >= planes) return;
  double totals[kTallies] = {};
  for (int chunk = threadIdx.x % kWarp; chunk < chunks; chunk += kWarp) {
    const auto partial = load<kTallies>(partials + (plane * chunks + chunk) * kTallies);
#pragma unroll
    for (int k = 0; k < kTallies; ++k) totals[k] += partial[k];
  }
#pragma unroll
  for (int k = 0; k < kTallies; ++k) totals[k] = warp_sum(totals[k]);
  if (threadIdx.x % kWarp != 0) return;
  const double positive = 1 / fmax(totals[kPositives], 1.0), negative = 1 / fmax(totals[kNegatives], 1.0);
  loss[plane] = A(totals[kPositiveSum] * positive + totals[kNegativeSum] * negative);
  shares[2 * plane] = A(positive);
  shares[2 * plane + 1] = A(negative);
}

template <typename T, typename Target, int V, bool kBernoulli>
__global__ void __launch_bounds__(kThreads)
    kl_gradient(Runs runs, const T* __restrict__ logits, const Target* __restrict__ targets, Acc<T> ignored,
                const Acc<T>* __restrict__ shares, const Acc<T>* __restrict__ grad_loss,
                T* __restrict__ grad_logits) {
  using A = Acc<T>;
  const unsigned block = gridDim.x - 1 - blockIdx.x;  // Start where forward ended, which may still be in L2.
  const int64_t run = block / runs.chunks;
  Vec<A, V> positive, negative;
#pragma unroll
  for (int i = 0; i < V; ++i) {
    const int64_t plane = run * runs.channels + (threadIdx.x * V + i) % runs.channels;
    positive[i] = grad_loss[plane] * shares[2 * plane];
    negative[i] = grad_loss[plane] * shares[2 * plane + 1];
  }
  for_chunk<V>(runs, run, block % runs.chunks, logits, targets, [&](int64_t at, Vec<A, V> x, Vec<A, V> t) {
    Vec<A, V> grad;
#pragma unroll
    for (int i = 0; i < V; ++i) {
      const A slope = kBernoulli ? sigmoid(x[i]) - t[i] : -t[i] * sigmoid(-x[i]);
      grad[i] = t[i] == ignored ? A(0) : slope * (t[i] > A(0.5) ? positive[i] : negative[i]);
    }
    store(grad_logits + at, grad);
  });
}

// Calls body(Type<T>, Type<Target>, width, is_bernoulli). Targets are in T, or else in Acc<T>.
template <typename Body>
void dispatch_inputs(Dtype dtype, Dtype target_dtype, bool wide, bool bernoulli, Body body) {
  dispatch(dtype, [&](auto type) {
    dispatch(dtype == target_dtype, [&](auto same) {
      dispatch(wide, [&](auto is_wide) {
        dispatch(bernoulli, [&](auto is_bernoulli) {
          using T = typename decltype(type)::type;
          using Target = std::conditional_t<decltype(same)::value, T, Acc<T>>;
          constexpr int kLanes = decltype(is_wide)::value && sizeof(T) < 8 ? 4 : 1;
          body(type, Type<Target>{}, std::integral_constant<int, kLanes>{}, is_bernoulli);
        });
      });
    });
  });
}

void balanced_kl_forward(cudaStream_t stream, const void* logits, Dtype dtype, const void* targets,
                         Dtype target_dtype, int64_t count, int64_t length, int channels, int chunks,
                         double ignore_value, bool bernoulli, void* partials, void* loss, void* shares) {
  if (channels == 0) return;
  const bool wide = length % 4 == 0 && aligned(logits, targets);
  dispatch_inputs(dtype, target_dtype, wide, bernoulli, [&](auto type, auto target, auto width, auto form) {
    using T = typename decltype(type)::type;
    using Target = typename decltype(target)::type;
    constexpr int V = decltype(width)::value;
    launch(kl_tally<T, Target, V, decltype(form)::value>, count * chunks, kThreads, 0, stream,
           Runs(count, length, channels, chunks, V), logits, targets, Target(ignore_value), partials);
    launch(kl_finish<Acc<T>>, ceil_div(count * channels, kThreads / kWarp), kThreads, 0, stream, partials,
           count * channels, chunks, loss, shares);
  });
}

void balanced_kl_backward(cudaStream_t stream, const void* logits, Dtype dtype, const void* targets,
                          Dtype target_dtype, int64_t count, int64_t length, int channels, int chunks,
                          double ignore_value, bool bernoulli, const void* shares, const void* grad_loss,
                          void* grad_logits) {
  if (channels == 0) return;
  const bool wide = length % 4 == 0 && aligned(logits, targets, grad_logits);
  dispatch_inputs(dtype, target_dtype, wide, bernoulli, [&](auto type, auto target, auto width, auto form) {
    using T = typename decltype(type)::type;
    using Target = typename decltype(target)::type;
    constexpr int V = decltype(width)::value;
    launch(kl_gradient<T, Target, V, decltype(form)::value>, count * chunks, kThreads, 0, stream,
           Runs(count, length, channels, chunks, V), logits, targets, Target(ignore_value), shares, grad_loss,
           grad_logits);
  });
}

}  // namespace

WSSEG_EXPORT(balanced_kl_forward)
WSSEG_EXPORT(balanced_kl_backward)

}  // namespace wsseg
