// What the transformer's kernels share. They walk matrices whose width is a multiple of 8, one warp to a row.
#pragma once

#include "device.cuh"
#include "launch.cuh"

namespace wsseg {

constexpr int kRowWarps = 8, kRowThreads = kRowWarps * kWarp;

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }

// A warp's first row, and the step to its next.
__device__ __forceinline__ int64_t first_row() { return int64_t(blockIdx.x) * kRowWarps + threadIdx.x / kWarp; }
__device__ __forceinline__ int64_t row_step() { return int64_t(gridDim.x) * kRowWarps; }

// Adds up the warps' sums of the N columns from `column` on, in a fixed order, into this block's row of `partials`.
// All threads of the block call it. `add_parts` then adds the blocks' rows, so no atomic operation is needed.
template <int N>
__device__ __forceinline__ void store_column_sums(float* partials, int width, int column, Vec<float, N> sums) {
  __shared__ Vec<float, N> by_thread[kRowThreads];
  __syncthreads();
  by_thread[threadIdx.x] = sums;
  __syncthreads();
  if (threadIdx.x >= kWarp || column >= width) return;
  for (int warp = 1; warp < kRowWarps; ++warp) {
#pragma unroll
    for (int i = 0; i < N; ++i) sums[i] += by_thread[warp * kWarp + threadIdx.x][i];
  }
  store(partials + int64_t(blockIdx.x) * width + column, sums);
}

// For kernels in which a lane keeps to N columns: its first, and a grid of `parts` blocks for each strip of columns.
template <int N>
__device__ __forceinline__ int strip_column() {
  return (blockIdx.y * kWarp + lane()) * N;
}

template <int N>
dim3 strips(int parts, int width) {
  return dim3(parts, ceil_div(width, kWarp * N));
}

inline unsigned blocks_for_rows(int64_t rows) { return ceil_div(rows, kRowWarps); }

// `dispatch` for the two 16-bit types.
template <typename Body>
void dispatch_half(Dtype dtype, Body&& body) {
  if (dtype != Dtype::float16 && dtype != Dtype::bfloat16) throw cudaErrorInvalidValue;
  dtype == Dtype::float16 ? body(Type<__half>{}) : body(Type<__nv_bfloat16>{});
}

}  // namespace wsseg
