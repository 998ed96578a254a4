// Coarse maps, resized as by torch's bilinear mode, beside fine ones. All are channels_last, and a thread takes
// 16 bytes of a pixel. The widths count such accesses.
#include "device.cuh"
#include "launch.cuh"

namespace wsseg {
namespace {

constexpr int kThreads = 256;

struct Axis {
  int coarse, fine;
};

// The two coarse places that a fine one lies between, and the second's weight.
struct Between {
  int low, high;
  float share;

  __device__ Between(Axis axis, int fine) {
    const float source = fmaxf(float(axis.coarse) / axis.fine * (fine + 0.5f) - 0.5f, 0);
    low = min(int(source), axis.coarse - 1), high = min(low + 1, axis.coarse - 1), share = source - low;
  }

  __device__ float weight_of(int coarse) const { return (coarse == low) * (1 - share) + (coarse == high) * share; }
};

// A range of fine places that holds all those which read a coarse one.
__device__ int2 readers(Axis axis, int coarse) {
  const float zoom = float(axis.fine) / axis.coarse;
  return {max(int((coarse - 0.5f) * zoom - 0.5f), 0), min(int((coarse + 1.5f) * zoom + 0.5f), axis.fine - 1)};
}

template <typename T>
__global__ void __launch_bounds__(kThreads)
    join_kernel(int count, Axis down, Axis across, int coarse_width, int width, const T* __restrict__ coarse,
                const T* __restrict__ fine, T* __restrict__ out) {
  constexpr int kV = kWidth<T>;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= count) return;
  const int pixel = index / width, part = index % width, row = pixel / across.fine;
  out += int64_t(index) * kV;
  if (part >= coarse_width) {
    return store(out, load<kV>(fine + (int64_t(pixel) * (width - coarse_width) + part - coarse_width) * kV));
  }
  const Between y(down, row % down.fine), x(across, pixel % across.fine);
  const auto corner = [&](int at_y, int at_x) {
    const int64_t place = (int64_t(row / down.fine) * down.coarse + at_y) * across.coarse + at_x;
    return convert<float>(load<kV>(coarse + (place * coarse_width + part) * kV));
  };
  const auto a = corner(y.low, x.low), b = corner(y.low, x.high), c = corner(y.high, x.low), d = corner(y.high, x.high);
  Vec<float, kV> values;
#pragma unroll
  for (int i = 0; i < kV; ++i) {
    values[i] = (1 - y.share) * ((1 - x.share) * a[i] + x.share * b[i]) +
                y.share * ((1 - x.share) * c[i] + x.share * d[i]);
  }
  store(out, values);
}

// Each coarse place gathers its own sum, so that no atomics are needed.
template <typename T>
__global__ void __launch_bounds__(kThreads)
    join_backward_kernel(int count, Axis down, Axis across, int coarse_width, int width, const T* __restrict__ grad,
                         T* __restrict__ grad_coarse) {
  constexpr int kV = kWidth<T>;
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= count) return;
  const int pixel = index / coarse_width, row = pixel / across.coarse;
  const int own_y = row % down.coarse, own_x = pixel % across.coarse;
  const int2 rows = readers(down, own_y), columns = readers(across, own_x);
  Vec<float, kV> sums = {};
  for (int y = rows.x; y <= rows.y; ++y) {
    const float row_weight = Between(down, y).weight_of(own_y);
    const int64_t start = (int64_t(row / down.coarse) * down.fine + y) * across.fine;
    for (int x = columns.x; x <= columns.y; ++x) {
      const float weight = row_weight * Between(across, x).weight_of(own_x);
      if (weight == 0) continue;
      const auto values = convert<float>(load<kV>(grad + ((start + x) * width + index % coarse_width) * kV));
#pragma unroll
      for (int i = 0; i < kV; ++i) sums[i] += weight * values[i];
    }
  }
  store(grad_coarse + int64_t(index) * kV, sums);
}

template <typename Body>
void dispatch_half(Dtype dtype, Body&& body) {
  dtype == Dtype::float16 ? body(Type<__half>{}) : body(Type<__nv_bfloat16>{});
}

void join(cudaStream_t stream, Dtype dtype, int samples, int coarse_width, int coarse_rows, int coarse_columns,
          int width, int rows, int columns, const void* coarse, const void* fine, void* out) {
  const int count = samples * rows * columns * width;
  dispatch_half(dtype, [&](auto type) {
    launch(join_kernel<typename decltype(type)::type>, ceil_div(count, kThreads), kThreads, 0, stream, count,
           Axis{coarse_rows, rows}, Axis{coarse_columns, columns}, coarse_width, width, coarse, fine, out);
  });
}

void join_backward(cudaStream_t stream, Dtype dtype, int samples, int coarse_width, int coarse_rows,
                   int coarse_columns, int width, int rows, int columns, const void* grad, void* grad_coarse) {
  const int count = samples * coarse_rows * coarse_columns * coarse_width;
  dispatch_half(dtype, [&](auto type) {
    launch(join_backward_kernel<typename decltype(type)::type>, ceil_div(count, kThreads), kThreads, 0, stream, count,
           Axis{coarse_rows, rows}, Axis{coarse_columns, columns}, coarse_width, width, grad, grad_coarse);
  });
}

}  // namespace

WSSEG_EXPORT(join)
WSSEG_EXPORT(join_backward)

}  // namespace wsseg
