// The multi-label margin loss. wsseg/ops/margin.py says what it computes.
// A block takes a row, and each of its warps takes tiles of classes. A warp holds its tile's scores in
// registers. A few targets are passed by them one by one. More are sorted across the warp's lanes, where a
// binary search finds all of a class's pairs.
#include <cassert>

#include "device.cuh"
#include "launch.cuh"

namespace wsseg {
namespace {

constexpr int kHeld = 16;  // Scores in each lane's registers.
constexpr int kTile = kHeld * kWarp;
constexpr int kMostWarps = 8;
constexpr int kFewTargets = 14;

__device__ __forceinline__ unsigned warp_count(unsigned count) {
#if __CUDA_ARCH__ >= 800
  return __reduce_add_sync(kAllLanes, count);
#else
  return warp_sum(count);
#endif
}

// Each lane gets the sum over itself and the lanes before it.
template <typename A>
__device__ __forceinline__ A running_sum(A value, int lane) {
#pragma unroll
  for (int step = 1; step < kWarp; step *= 2) {
    const A earlier = __shfl_up_sync(kAllLanes, value, step);
    if (lane >= step) value += earlier;
  }
  return value;
}

// Up to a warp's worth of a row's list of targets, one in each lane.
template <typename A>
struct Targets {
  int count;
  int64_t index;  // -1 in the lanes that hold none.
  A margin;       // 1 - the target's score; -infinity in those lanes, and for a NaN.

  // A bitonic sort, the widest margin first.
  __device__ __forceinline__ Targets sorted(int lane) const {
    A own = margin;
    int source = lane;
#pragma unroll
    for (int run = 2; run <= kWarp; run *= 2) {
#pragma unroll
      for (int step = run / 2; step > 0; step /= 2) {
        const A other = __shfl_xor_sync(kAllLanes, own, step);
        const int other_source = __shfl_xor_sync(kAllLanes, source, step);
        const bool keeps_wider = ((lane & step) == 0) == ((lane & run) == 0);
        if (keeps_wider ? other > own : other < own) own = other, source = other_source;
      }
    }
    return {count, __shfl_sync(kAllLanes, index, source), own};
  }

  // Calls visit(k, pairs): held[k] is within the margins of the first `pairs` sorted targets, and of no other.
  template <typename Visit>
  __device__ __forceinline__ void find_pairs(const A (&held)[kHeld], Visit visit) const {
    const A limit = -margin;
    const A middle = __shfl_sync(kAllLanes, limit, kWarp / 2 - 1), last = __shfl_sync(kAllLanes, limit, kWarp - 1);
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      int pairs = held[k] > middle ? kWarp / 2 : 0;
#pragma unroll
      for (int step = kWarp / 4; step > 0; step /= 2) {
        if (held[k] > __shfl_sync(kAllLanes, limit, pairs + step - 1)) pairs += step;
      }
      visit(k, held[k] > last ? kWarp : pairs);
    }
  }

  // The sum of the hinges between the targets and this lane's scores.
  __device__ __forceinline__ A sum_hinges(const A (&held)[kHeld], int lane) const {
    A sums[4] = {};
    if (count > kFewTargets) {
      const A margins = running_sum(margin, lane);
      find_pairs(held, [&](int k, int pairs) {
        const A hinges = pairs * held[k] + __shfl_sync(kAllLanes, margins, pairs - 1);
        if (pairs > 0) sums[0] += hinges;
      });
      return sums[0];
    }
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      const A own = __shfl_sync(kAllLanes, margin, j);
#pragma unroll
      for (int k = 0; k < kHeld; ++k) sums[k % 4] += fmax(own + held[k], A(0));
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

  // Adds each score's pairs to `pairs`, and returns those of this lane's target with the whole tile.
  // Counting in floats keeps the integer unit free for the comparisons.
  __device__ __forceinline__ unsigned count_pairs(const A (&held)[kHeld], int lane, float (&pairs)[kHeld]) const {
    if (count > kFewTargets) {
      __shared__ unsigned ending_at[kMostWarps * kWarp];
      ending_at[threadIdx.x] = 0;
      __syncwarp();
      find_pairs(held, [&](int k, int found) {
        pairs[k] += found;
        if (found > 0) atomicAdd(&ending_at[threadIdx.x - lane + found - 1], 1u);
      });
      __syncwarp();
      // A target is paired with each class whose pairs end at it, or after it.
      const unsigned ending = ending_at[threadIdx.x], so_far = running_sum(ending, lane);
      return __shfl_sync(kAllLanes, so_far, kWarp - 1) - so_far + ending;
    }
    unsigned own_pairs = 0;
#pragma unroll 1
    for (int j = 0; j < count; ++j) {
      const A limit = -__shfl_sync(kAllLanes, margin, j);
      float counts[2] = {};
#pragma unroll
      for (int k = 0; k < kHeld; ++k) {
        const float within = held[k] > limit ? 1.f : 0.f;
        pairs[k] += within;
        counts[k % 2] += within;
      }
      const unsigned total = warp_count(unsigned(counts[0] + counts[1]));
      if (lane == j) own_pairs = total;
    }
    return own_pairs;
  }
};

template <typename T>
struct Row {
  using A = Acc<T>;
  const T* scores;
  const int64_t* list;
  int64_t classes;
  int lane;
  Targets<A> first;  // Most lists end within it.

  __device__ Row(const T* all_scores, const int64_t* lists, int64_t classes)
      : scores(all_scores + blockIdx.x * classes), list(lists + blockIdx.x * classes), classes(classes),
        lane(threadIdx.x % kWarp) {}

  __device__ __forceinline__ Targets<A> read_targets(int64_t start) const {
    const int64_t index = start + lane < classes ? list[start + lane] : -1;
    const unsigned ends = __ballot_sync(kAllLanes, index < 0 || index >= classes);
    const int count = ends ? __ffs(ends) - 1 : kWarp;
    assert((lane != count || index == -1) && "targets must lie between -1 and the number of classes - 1");
    const A margin = lane < count ? fmax(1 - A(scores[index]), A(-INFINITY)) : A(-INFINITY);
    const Targets<A> targets = {count, lane < count ? index : -1, margin};
    return count > kFewTargets ? targets.sorted(lane) : targets;
  }

  template <typename Visit>
  __device__ __forceinline__ void for_targets(Visit visit) const {
    Targets<A> targets = first;
    for (int64_t next = kWarp;; next += kWarp) {
      visit(targets);
      if (targets.count < kWarp) return;
      targets = read_targets(next);
    }
  }

  // Class start + k * kWarp + lane goes to held[k].
  __device__ __forceinline__ void read_tile(int64_t start, A (&held)[kHeld]) const {
    const int size = int(min(classes - start, int64_t(kTile))) - lane;
    const T* own = scores + start + lane;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) held[k] = k * kWarp < size ? A(own[k * kWarp]) : A(-INFINITY);
  }

  // Lowers the tile's targets to -infinity, where they are within no margin. Bit k says that held[k] is one.
  __device__ __forceinline__ unsigned drop_targets(int64_t start, A (&held)[kHeld]) const {
    __shared__ unsigned flags[kMostWarps * kWarp];
    flags[threadIdx.x] = 0;
    __syncwarp();
    for_targets([&](const Targets<A>& targets) {
      const int64_t at = targets.index - start;
      if (at >= 0 && at < kTile) atomicOr(&flags[threadIdx.x - lane + int(at) % kWarp], 1u << (int(at) / kWarp));
    });
    __syncwarp();
    const unsigned own = flags[threadIdx.x];
#pragma unroll
    for (int k = 0; k < kHeld; ++k) held[k] = own >> k & 1 ? A(-INFINITY) : held[k];
    return own;
  }

  // Calls visit(start, held) for this warp's tiles. The first is on its way while the targets are read.
  template <typename Prepare, typename Visit>
  __device__ __forceinline__ void for_tiles(Prepare prepare, Visit visit) {
    A held[kHeld];
    int64_t start = threadIdx.x / kWarp * kTile;
    read_tile(start, held);
    first = read_targets(0);
    prepare();
    while (true) {
      visit(start, held);
      start += blockDim.x * kHeld;
      if (start >= classes) return;
      read_tile(start, held);
    }
  }
};

template <typename T>
__global__ void __launch_bounds__(kMostWarps* kWarp, 4)
    margin_rows(const T* __restrict__ scores, const int64_t* __restrict__ lists, int64_t classes,
                Acc<T>* __restrict__ row_losses) {
  using A = Acc<T>;
  Row<T> row(scores, lists, classes);
  A loss = 0;
  row.for_tiles([] {}, [&](int64_t start, A(&held)[kHeld]) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) loss = held[k] != held[k] ? held[k] : loss;  // fmax would hide a NaN.
    row.drop_targets(start, held);
    row.for_targets([&](const Targets<A>& targets) { loss += targets.sum_hinges(held, row.lane); });
  });
  loss = block_sum(loss);
  if (threadIdx.x == 0) row_losses[blockIdx.x] = loss / A(max(classes, int64_t(1)));
}

template <typename A>
__global__ void __launch_bounds__(1024)
    margin_total(const A* __restrict__ row_losses, int64_t rows, A share, A* __restrict__ total) {
  A sum = 0;
#pragma unroll 4
  for (int64_t row = threadIdx.x; row < rows; row += blockDim.x) sum += row_losses[row];
  sum = block_sum(sum);
  if (threadIdx.x == 0) *total = sum * share;
}

// A class's gradient is a count of its pairs within the margin. A target's pairs lie in every tile, and meet
// in `counters` (rows, classes) through integer atomics, whose order does not matter.
template <typename T>
__global__ void __launch_bounds__(kMostWarps* kWarp, 4)
    margin_gradient(const T* __restrict__ scores, const int64_t* __restrict__ lists, int64_t classes,
                    Acc<T> share, const Acc<T>* __restrict__ grad, int64_t grad_stride, unsigned* counters,
                    T* __restrict__ grad_scores) {
  using A = Acc<T>;
  Row<T> row(scores, lists, classes);
  const A unit = grad[blockIdx.x * grad_stride] * share;
  const bool leads = threadIdx.x < kWarp;
  counters += blockIdx.x * classes;
  grad_scores += blockIdx.x * classes;
  const auto clear_counters = [&] {
    if (leads) {
      row.for_targets([&](const Targets<A>& targets) {
        if (targets.index >= 0) counters[targets.index] = 0;
      });
    }
    __syncthreads();
  };
  row.for_tiles(clear_counters, [&](int64_t start, A(&held)[kHeld]) {
    const unsigned is_target = row.drop_targets(start, held);
    float pairs[kHeld] = {};
    row.for_targets([&](const Targets<A>& targets) {
      const unsigned own_pairs = targets.count_pairs(held, row.lane, pairs);
      if (own_pairs != 0) atomicAdd(counters + targets.index, own_pairs);
    });
    const int size = int(min(classes - start, int64_t(kTile))) - row.lane;
    T* own = grad_scores + start + row.lane;
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (k * kWarp < size && !(is_target >> k & 1)) own[k * kWarp] = T(unit * pairs[k]);
    }
  });
  __syncthreads();
  if (!leads) return;
  row.for_targets([&](const Targets<A>& targets) {
    if (targets.index >= 0) grad_scores[targets.index] = T(-unit * A(__ldcg(counters + targets.index)));
  });
}

// A warp for each row. What follows a list's -1 is left unwritten.
__global__ void list_targets(const bool* __restrict__ multi_hot, int64_t classes, int64_t* __restrict__ lists) {
  multi_hot += blockIdx.x * classes;
  lists += blockIdx.x * classes;
  int64_t listed = 0;
  for (int64_t start = threadIdx.x; start < classes + threadIdx.x; start += kTile) {
    bool tagged[kHeld];
#pragma unroll
    for (int k = 0; k < kHeld; ++k) tagged[k] = start + k * kWarp < classes && multi_hot[start + k * kWarp];
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      const unsigned votes = __ballot_sync(kAllLanes, tagged[k]);
      if (tagged[k]) lists[listed + __popc(votes & ((1u << threadIdx.x) - 1))] = start + k * kWarp;
      listed += __popc(votes);
    }
  }
  if (listed + threadIdx.x < classes) lists[listed + threadIdx.x] = -1;
}

int threads_for(int64_t classes) { return kWarp * std::clamp<int64_t>(ceil_div(classes, kTile), 1, kMostWarps); }

void margin_list_targets(cudaStream_t stream, const bool* multi_hot, int64_t rows, int64_t classes,
                         int64_t* lists) {
  launch(list_targets, rows, kWarp, 0, stream, multi_hot, classes, lists);
}

void margin_forward(cudaStream_t stream, const void* scores, Dtype dtype, const int64_t* lists, int64_t rows,
                    int64_t classes, double row_share, void* row_losses, void* total) {
  dispatch(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    launch(margin_rows<T>, rows, threads_for(classes), 0, stream, scores, lists, classes, row_losses);
    if (total != nullptr) launch(margin_total<Acc<T>>, 1, 1024, 0, stream, row_losses, rows, row_share, total);
  });
}

void margin_backward(cudaStream_t stream, const void* scores, Dtype dtype, const int64_t* lists, int64_t rows,
                     int64_t classes, double row_share, const void* grad, int64_t grad_stride,
                     unsigned* counters, void* grad_scores) {
  if (classes == 0) return;
  dispatch(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    launch(margin_gradient<T>, rows, threads_for(classes), 0, stream, scores, lists, classes,
           row_share / classes, grad, grad_stride, counters, grad_scores);
  });
}

}  // namespace

WSSEG_EXPORT(margin_list_targets)
WSSEG_EXPORT(margin_forward)
WSSEG_EXPORT(margin_backward)

}  // namespace wsseg
