// The CPG switch, in one launch that reads each plane from one source. wsseg/ops/switch.py says what it computes.
#include "device.cuh"
#include "launch.cuh"

namespace wsseg {
namespace {

constexpr int kThreads = 256;
constexpr int kLanes = 4;
constexpr int kInFlight = 4;
constexpr int kChunk = kThreads * kLanes * kInFlight;

// An (N, C) input, and the threshold it is held against, which is rounded to its dtype as torch rounds it.
struct Table {
  const void* data;
  Dtype dtype;
  int64_t image_stride, class_stride;
  double threshold;

  Table(const void* data, Dtype dtype, int64_t image_stride, int64_t class_stride, double exact)
      : data(data), dtype(dtype), image_stride(image_stride), class_stride(class_stride) {
    dispatch(dtype, [&](auto type) {
      using T = typename decltype(type)::type;
      threshold = Acc<T>(T(exact));
    });
  }

  __device__ double at(int64_t image, int64_t channel) const {
    const int64_t i = image * image_stride + channel * class_stride;
    if (dtype == Dtype::float32) return static_cast<const float*>(data)[i];
    if (dtype == Dtype::float16) return float(static_cast<const __half*>(data)[i]);
    if (dtype == Dtype::bfloat16) return float(static_cast<const __nv_bfloat16*>(data)[i]);
    return static_cast<const double*>(data)[i];
  }
};

struct Shape {
  unsigned classes, chunks;
  int64_t width, pixels;
};

// An (N, C, H, W) input. `wide` says that each plane is dense and aligned, as the output's planes then are.
struct Planes {
  const void* data;
  int64_t image_stride, class_stride, row_stride, column_stride;
  bool wide;
};

template <bool kSigmoid, typename Out, typename In>
__device__ __forceinline__ Out map_value(In value) {
  if constexpr (kSigmoid) return Out(sigmoid(Acc<In>(value)));
  else return value;
}

template <bool kSigmoid, typename In, typename Out>
__device__ __forceinline__ void copy_chunk(const Planes& planes, const Shape& shape, int64_t image,
                                           int64_t channel, int64_t start, Out* __restrict__ out) {
  const In* in = static_cast<const In*>(planes.data) + image * planes.image_stride + channel * planes.class_stride;
  const int size = int(min(int64_t(kChunk), shape.pixels - start));
  if (size <= 0) return;
  if (planes.wide) {
    Vec<In, kLanes> values[kInFlight];
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = (k * kThreads + threadIdx.x) * kLanes;
      if (at < size) values[k] = load<kLanes>(in + start + at);
    }
#pragma unroll
    for (int k = 0; k < kInFlight; ++k) {
      const int at = (k * kThreads + threadIdx.x) * kLanes;
      if (at >= size) break;
      Vec<Out, kLanes> mapped;
#pragma unroll
      for (int i = 0; i < kLanes; ++i) mapped[i] = map_value<kSigmoid, Out>(values[k][i]);
      store(out + start + at, mapped);
    }
    return;
  }
  const bool even_rows = planes.row_stride == shape.width * planes.column_stride;
  for (int64_t pixel = start + threadIdx.x; pixel < start + size; pixel += kThreads) {
    const int64_t row = even_rows ? 0 : pixel / shape.width, column = pixel - row * shape.width;
    out[pixel] = map_value<kSigmoid, Out>(in[row * planes.row_stride + column * planes.column_stride]);
  }
}

template <typename Seed, typename Logit>
__global__ void __launch_bounds__(kThreads)
    switch_planes(Shape shape, Planes seeds, Planes logits, Table loss, Table labels, Table scores,
                  Seed* __restrict__ maps, bool* __restrict__ switched) {
  const unsigned plane = blockIdx.x / shape.chunks, chunk = blockIdx.x % shape.chunks;
  const unsigned image = plane / shape.classes, channel = plane % shape.classes;
  // Each comparison is false for a NaN. `&` lets the three loads start together.
  const bool switches = (labels.at(image, channel) >= labels.threshold) &
                        (scores.at(image, channel) >= scores.threshold) &
                        (loss.at(image, channel) <= loss.threshold);
  if (chunk == 0 && threadIdx.x == 0) switched[plane] = switches;
  Seed* out = maps + plane * shape.pixels;
  if (switches) copy_chunk<true, Logit>(logits, shape, image, channel, int64_t(chunk) * kChunk, out);
  else copy_chunk<false, Seed>(seeds, shape, image, channel, int64_t(chunk) * kChunk, out);
}

// Each input comes as its address, dtype and strides.
void cpg_switch(cudaStream_t stream,
                const void* seeds, Dtype seed_dtype, int64_t seed_n, int64_t seed_c, int64_t seed_h, int64_t seed_w,
                const void* logits, Dtype logit_dtype, int64_t logit_n, int64_t logit_c, int64_t logit_h, int64_t logit_w,
                const void* loss, Dtype loss_dtype, int64_t loss_n, int64_t loss_c,
                const void* labels, Dtype label_dtype, int64_t label_n, int64_t label_c,
                const void* scores, Dtype score_dtype, int64_t score_n, int64_t score_c,
                int64_t images, int64_t classes, int64_t height, int64_t width, double tau, double min_loss,
                void* maps, bool* switched) {
  const int64_t pixels = height * width;
  const Shape shape{unsigned(classes), unsigned(std::max<int64_t>(1, ceil_div(pixels, kChunk))), width, pixels};
  const auto planes = [&](const void* data, int64_t n, int64_t c, int64_t h, int64_t w) {
    return Planes{data, n, c, h, w, h == width && w == 1 && (n | c | pixels) % kLanes == 0 && aligned(data, maps)};
  };
  dispatch(seed_dtype, [&](auto seed) {
    dispatch(logit_dtype, [&](auto logit) {
      launch(switch_planes<typename decltype(seed)::type, typename decltype(logit)::type>,
             images * classes * shape.chunks, kThreads, 0, stream, shape,
             planes(seeds, seed_n, seed_c, seed_h, seed_w), planes(logits, logit_n, logit_c, logit_h, logit_w),
             Table(loss, loss_dtype, loss_n, loss_c, min_loss), Table(labels, label_dtype, label_n, label_c, 0.5),
             Table(scores, score_dtype, score_n, score_c, tau), maps, switched);
    });
  });
}

}  // namespace

WSSEG_EXPORT(cpg_switch)

}  // namespace wsseg
