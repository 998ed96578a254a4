// Mask refinement. wsseg/ops/refine.py says what it computes.
// The planes in use are packed in groups of four, so that one load serves four sums. A thread keeps its
// pixel's weights in registers for all of an image's groups, and the L1 cache holds its tile's neighbours.
// Photos whose threads all fit on the GPU at once keep the weights there through every iteration too.
#include <cooperative_groups.h>

#include "device.cuh"
#include "launch.cuh"

namespace wsseg {
namespace {

constexpr int kGroup = 4;  // A last plane that would be alone in its group stays a plain plane.
constexpr int kMostDilations = 16;
constexpr int kUsualDilations = 6;  // Compiled apart: only a fixed count lets the weights stay in registers.
constexpr int kThreads = 256;
constexpr int kTileWidth = 16, kTileHeight = 16, kTilesAtOnce = 2, kMostHeldTiles = 3;
constexpr int kTileThreads = kTileWidth * kTileHeight;

struct Problem {
  int planes, groups, height, width, pixels, tiles_across, tiles, dilation_count;
  int dilations[kMostDilations];
};

// An image's row of the scratch table: how many planes are in use, its planes with those first, and their flags.
struct Order {
  int* row;
  int planes;
  __host__ __device__ Order(int* table, int64_t sample, int planes)
      : row(table + sample * (2 * planes + 1)), planes(planes) {}
  __device__ int& used() const { return row[0]; }
  __device__ int& plane_in(int slot) const { return row[1 + slot]; }
  __device__ int& in_use(int plane) const { return row[1 + planes + plane]; }
};

// A block for each plane. It stops at the first value that is not zero.
template <typename T>
__global__ void __launch_bounds__(1024) find_planes_in_use(Problem problem, const T* __restrict__ masks, int* table) {
  constexpr int kInFlight = 16;
  const T* plane = masks + int64_t(blockIdx.x) * problem.pixels;
  bool found = __syncthreads_or(Acc<T>(plane[threadIdx.x % problem.pixels]) != 0);
  for (int start = blockDim.x; start < problem.pixels && !found; start += kInFlight * blockDim.x) {
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      found |= Acc<T>(plane[min(start + k * int(blockDim.x) + int(threadIdx.x), problem.pixels - 1)]) != 0;
    }
    found = __syncthreads_or(found);
  }
  const Order order(table, blockIdx.x / problem.planes, problem.planes);
  if (threadIdx.x == 0) order.in_use(blockIdx.x % problem.planes) = found;
}

// A warp for each image.
__global__ void order_planes(int planes, int* table) {
  const Order order(table, blockIdx.x, planes);
  int used = 0;
  for (int start = 0; start < planes; start += kWarp) {
    const int plane = start + threadIdx.x;
    const bool in_use = plane < planes && order.in_use(plane);
    const unsigned votes = __ballot_sync(kAllLanes, in_use);
    const int used_before = used + __popc(votes & ((1u << threadIdx.x) - 1));
    if (plane < planes) order.plane_in(in_use ? used_before : planes - 1 - (plane - used_before)) = plane;
    used += __popc(votes);
  }
  if (threadIdx.x == 0) order.used() = used;
}

// Between masks (N, K, H, W) and packed (N, groups, H, W, kGroup). Unpacking also zeroes the unused planes.
template <typename T, bool kPack>
__global__ void __launch_bounds__(kThreads)
    repack(Problem problem, int* table, std::conditional_t<kPack, const T, T>* __restrict__ masks,
           Acc<T>* __restrict__ packed) {
  const unsigned chunks = (problem.pixels + kThreads - 1) / kThreads;
  const int64_t sample = blockIdx.x / chunks;
  const int pixel = blockIdx.x % chunks * kThreads + threadIdx.x;
  if (pixel >= problem.pixels) return;
  const Order order(table, sample, problem.planes);
  const int used = order.used();
  masks += sample * problem.planes * problem.pixels + pixel;
  packed += sample * problem.groups * problem.pixels * kGroup;
  for (int first = blockIdx.y * kGroup; first < (kPack ? used : problem.planes); first += gridDim.y * kGroup) {
    const bool is_tail = first + 1 == used;
    Acc<T>* group = packed + int64_t(first) * problem.pixels + (is_tail ? pixel : pixel * kGroup);
    Vec<Acc<T>, kGroup> values = {};
    if (!kPack && first < used) values = is_tail ? Vec<Acc<T>, kGroup>{*group} : load<kGroup>(group);
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      if (first + i >= (kPack ? used : problem.planes)) continue;
      auto& value = masks[int64_t(order.plane_in(first + i)) * problem.pixels];
      if constexpr (kPack) values[i] = Acc<T>(value);
      else value = T(first + i < used ? values[i] : 0);
    }
    if (kPack && is_tail) *group = values[0];
    if (kPack && !is_tail) store(group, values);
  }
}

// This thread's pixel, in a tile counted over all images. kDilations is their count, or 0 if only the problem has it.
template <int kDilations>
struct Pixel {
  static constexpr int kMostNeighbours = 8 * (kDilations ? kDilations : kMostDilations);
  const Problem& problem;
  int64_t sample;
  int x, y;

  __device__ Pixel(const Problem& problem, unsigned index) : problem(problem), sample(index / problem.tiles) {
    const int tile = index % problem.tiles;
    x = tile % problem.tiles_across * kTileWidth + threadIdx.x;
    y = tile / problem.tiles_across * kTileHeight + threadIdx.y;
  }
  __device__ bool inside() const { return x < problem.width && y < problem.height; }
  __device__ int offset() const { return y * problem.width + x; }
  __device__ int neighbours() const { return 8 * (kDilations ? kDilations : problem.dilation_count); }

  // Calls visit(n, offset) for each neighbour, in one layer of a stack of planes. The offsets of one layer
  // would serve for all, but the registers that held them are better spent on loads in flight.
  template <typename Visit>
  __device__ __forceinline__ void for_neighbours(int layer, Visit visit) const {
    const int top = layer * problem.height, row = top + y;
#pragma unroll(kDilations ? kDilations : 1)
    for (int d = 0; d < neighbours() / 8; ++d) {
      const int step = problem.dilations[d];
      const int rows[3] = {max(row - step, top), row, min(row + step, top + problem.height - 1)};
      const int columns[3] = {max(x - step, 0), x, min(x + step, problem.width - 1)};
#pragma unroll
      for (int k = 0; k < 8; ++k) {
        const int cell = k < 4 ? k : k + 1;
        visit(8 * d + k, unsigned(rows[cell / 3]) * problem.width + columns[cell % 3]);
      }
    }
  }

  // Calls visit(n) for each neighbour.
  template <typename Visit>
  __device__ __forceinline__ void for_neighbours(Visit visit) const {
    for_neighbours(0, [&](int n, unsigned) { visit(n); });
  }
};

// Reads the neighbours twice: registers that held them would not leave room for the weights.
template <typename A, int kDilations>
__device__ __forceinline__ void weigh(const Pixel<kDilations>& pixel, const A* __restrict__ image, A* weights) {
  const int count = pixel.neighbours(), pixels = pixel.problem.pixels;
  image += pixel.sample * 3 * pixels;
  A sharpness[3];
#pragma unroll 1
  for (int colour = 0; colour < 3; ++colour) {
    // Moments about one of the neighbours, so that a flat patch has a variance of exactly 0.
    A origin = 0, total = 0, squares = 0;
    pixel.for_neighbours(colour, [&](int n, unsigned at) {
      if (n == 0) origin = image[at];
      const A offset = image[at] - origin;
      total += offset;
      squares += offset * offset;
    });
    const A deviation = sqrt(fmax(squares - total * total / count, A(0)) / (count - 1));
    sharpness[colour] = 1 / (A(0.3) * deviation + A(1e-8));
  }
  pixel.for_neighbours([&](int n) { weights[n] = 0; });  // Distances, at first.
#pragma unroll 1
  for (int colour = 0; colour < 3; ++colour) {
    const A own = image[colour * pixels + pixel.offset()];
    pixel.for_neighbours(colour, [&](int n, unsigned at) {
      const A difference = (image[at] - own) * sharpness[colour];
      weights[n] += difference * difference;
    });
  }
  A nearest = weights[0], sum = 0;
  pixel.for_neighbours([&](int n) { nearest = fmin(nearest, weights[n]); });
  pixel.for_neighbours([&](int n) { sum += weights[n] = fast_exp((nearest - weights[n]) * A(1. / 3)); });
  const A share = 1 / sum;
  pixel.for_neighbours([&](int n) { weights[n] *= share; });
}

// One iteration for one pixel, whose image starts at `group` in `in` and `out`.
template <typename A, int kDilations>
__device__ __forceinline__ void average(const Pixel<kDilations>& pixel, int group, int used, const A* weights,
                                        const Vec<A, kGroup>* in, Vec<A, kGroup>* out) {
  const int pixels = pixel.problem.pixels;
#pragma unroll 1
  for (; used > 1; used -= kGroup, ++group) {
    constexpr int kInFlight = 4;  // Short of registers, the compiler would keep only two loads in flight.
    Vec<A, kGroup> sums = {}, values[kInFlight];
    pixel.for_neighbours(group, [&](int n, unsigned at) {
      values[n % kInFlight] = in[at];
      if ((n + 1) % kInFlight) return;
#pragma unroll
      for (int k = 0; k < kInFlight; ++k) {
#pragma unroll
        for (int i = 0; i < kGroup; ++i) sums[i] += weights[n + 1 - kInFlight + k] * values[k][i];
      }
    });
    out[group * pixels + pixel.offset()] = sums;
  }
  if (used == 1) {
    const A* last = in->values + int64_t(group) * pixels * (kGroup - 1);
    A sum = 0;
    pixel.for_neighbours(group, [&](int n, unsigned at) { sum += weights[n] * last[at]; });
    reinterpret_cast<A*>(out + group * pixels)[pixel.offset()] = sum;
  }
}

// all_weights: (N, neighbours, H, W)
template <typename A, int kDilations>
__global__ void __launch_bounds__(kTileThreads, kTilesAtOnce)
    weigh_neighbours(const __grid_constant__ Problem problem, int* table, const A* __restrict__ image,
                     A* __restrict__ all_weights) {
  const Pixel<kDilations> pixel(problem, blockIdx.x);
  if (!pixel.inside() || Order(table, pixel.sample, problem.planes).used() == 0) return;
  A weights[pixel.kMostNeighbours];
  weigh(pixel, image, weights);
  all_weights += pixel.sample * pixel.neighbours() * problem.pixels + pixel.offset();
  pixel.for_neighbours([&](int n) { all_weights[int64_t(n) * problem.pixels] = weights[n]; });
}

template <typename A, int kDilations>
__global__ void __launch_bounds__(kTileThreads, kTilesAtOnce)
    average_neighbours(const __grid_constant__ Problem problem, int* table, const A* __restrict__ all_weights,
                       const Vec<A, kGroup>* __restrict__ in, Vec<A, kGroup>* __restrict__ out) {
  // Iterations take turns in direction, so that each starts on the weights that the last left in the L2 cache.
  const Pixel<kDilations> pixel(problem, in < out ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
  const int used = Order(table, pixel.sample, problem.planes).used();
  if (!pixel.inside() || used == 0) return;
  A weights[pixel.kMostNeighbours];
  all_weights += pixel.sample * pixel.neighbours() * problem.pixels + pixel.offset();
  pixel.for_neighbours([&](int n) { weights[n] = all_weights[int64_t(n) * problem.pixels]; });
  const int64_t start = pixel.sample * problem.groups * problem.pixels;
  average(pixel, 0, used, weights, in + start, out + start);
}

// Both kernels above in one, for a few images. A block has a tile for each z, so that neighbours share its cache.
__global__ void __launch_bounds__(kTileThreads * kMostHeldTiles)
    refine_with_held_weights(const __grid_constant__ Problem problem, int* table, const float* __restrict__ image,
                             int samples, int iterations, Vec<float, kGroup>* even, Vec<float, kGroup>* odd) {
  const Pixel<kUsualDilations> pixel(problem, blockIdx.x * blockDim.z + threadIdx.z);
  const int used = pixel.sample < samples && pixel.inside() ? Order(table, pixel.sample, problem.planes).used() : 0;
  float weights[pixel.kMostNeighbours];
  if (used) weigh(pixel, image, weights);
#pragma unroll 1
  for (int i = 0; i < iterations; ++i) {
    if (i) cooperative_groups::this_grid().sync();
    average(pixel, int(pixel.sample) * problem.groups, used, weights, i % 2 ? odd : even, i % 2 ? even : odd);
  }
}

// How many images that kernel can take at once. It counts their packed groups in an int.
int samples_held(const Problem& problem) {
  const int blocks = device_attribute(cudaDevAttrCooperativeLaunch) ? multiprocessor_count() : 0;
  return std::min(blocks * kMostHeldTiles / problem.tiles, (1 << 30) / problem.groups / problem.pixels);
}

void refine_in_batches(cudaStream_t stream, const Problem& problem, int* table, const float* image, int64_t samples,
                       int iterations, void* const* copies) {
  const int64_t batch = ceil_div(samples, ceil_div(samples, samples_held(problem)));
  for (int64_t first = 0; first < samples; first += batch) {
    const int count = std::min(batch, samples - first), tiles = count * problem.tiles;
    const dim3 block(kTileWidth, kTileHeight, ceil_div(tiles, multiprocessor_count()));
    const auto part = [&](void* copy) {
      return static_cast<Vec<float, kGroup>*>(copy) + first * problem.groups * problem.pixels;
    };
    launch<true>(refine_with_held_weights, ceil_div(tiles, block.z), block, 0, stream, problem,
                 Order(table, first, problem.planes).row, image + first * 3 * problem.pixels, count, iterations,
                 part(copies[0]), part(copies[1]));
  }
}

// `dilations` is on the host. `packed` has room for two copies, which take turns as input and output.
void refine_masks(cudaStream_t stream, const void* image, const void* masks, Dtype dtype, int64_t samples,
                  int planes, int height, int width, int iterations, const int* dilations, int dilation_count,
                  int* table, void* weights, void* packed, void* refined) {
  const int groups = ceil_div(planes, kGroup), pixels = height * width;
  const int across = ceil_div(width, kTileWidth), tiles = across * ceil_div(height, kTileHeight);
  Problem problem{planes, groups, height, width, pixels, across, tiles, dilation_count, {}};
  std::copy_n(dilations, dilation_count, problem.dilations);
  const dim3 tile(kTileWidth, kTileHeight), chunks(samples * ceil_div(pixels, kThreads), std::min(groups, 2));
  dispatch(dtype, [&](auto type) {
    using T = typename decltype(type)::type;
    using A = Acc<T>;
    void* const copies[] = {packed, static_cast<A*>(packed) + samples * groups * pixels * kGroup};
    launch(find_planes_in_use<T>, samples * planes, pixels > 16384 ? 1024 : 256, 0, stream, problem, masks, table);
    launch(order_planes, samples, kWarp, 0, stream, planes, table);
    launch(repack<T, true>, chunks, kThreads, 0, stream, problem, table, masks, copies[0]);
    const bool is_usual = dilation_count == kUsualDilations && sizeof(A) == 4;
    if (is_usual && samples_held(problem)) {
      refine_in_batches(stream, problem, table, static_cast<const float*>(image), samples, iterations, copies);
    } else {
      dispatch(is_usual, [&](auto usual) {
        constexpr int kDilations = decltype(usual)::value && sizeof(A) == 4 ? kUsualDilations : 0;
        launch(weigh_neighbours<A, kDilations>, samples * tiles, tile, 0, stream, problem, table, image, weights);
        for (int i = 0; i < iterations; ++i) {
          launch(average_neighbours<A, kDilations>, samples * tiles, tile, 0, stream, problem, table, weights,
                 copies[i % 2], copies[1 - i % 2]);
        }
      });
    }
    launch(repack<T, false>, chunks, kThreads, 0, stream, problem, table, refined, copies[iterations % 2]);
  });
}

}  // namespace

WSSEG_EXPORT(refine_masks)

}  // namespace wsseg
