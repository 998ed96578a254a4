// A 1x1 convolution of channels_last tensors is a matrix product. These call torch's own cuBLAS for it,
// by address, so the library needs neither its headers nor a link to it.
#include "device.cuh"
#include "launch.cuh"

namespace wsseg {
namespace {

// cublasGemmEx, whose matrices are column-major.
using Gemm = int(void* handle, int transpose_a, int transpose_b, int m, int n, int k, const float* alpha,
                 const void* a, cudaDataType a_type, int a_stride, const void* b, cudaDataType b_type,
                 int b_stride, const float* beta, void* c, cudaDataType c_type, int c_stride,
                 int compute_type, int algorithm);
constexpr int kSumInFloat32 = 68, kDefaultAlgorithm = -1;

cudaDataType blas_type(Dtype dtype) {
  return dtype == Dtype::float16 ? CUDA_R_16F : dtype == Dtype::bfloat16 ? CUDA_R_16BF : CUDA_R_32F;
}

struct Matrix {
  const void* values;
  bool transposed;
};

struct Blas {
  Gemm* gemm;
  void* handle;  // already on the current stream
  Dtype dtype;

  // c (m x n) = a (m x k) * b (k x n) + beta * c
  void multiply(Matrix a, Matrix b, void* c, Dtype c_dtype, int m, int n, int k, float beta) const {
    const float alpha = 1;
    const cudaDataType type = blas_type(dtype);
    if (gemm(handle, a.transposed, b.transposed, m, n, k, &alpha, a.values, type, a.transposed ? k : m,
             b.values, type, b.transposed ? n : k, &beta, c, blas_type(c_dtype), m, kSumInFloat32,
             kDefaultAlgorithm) != 0) {
      throw cudaErrorUnknown;
    }
  }
};

// Row by row, x is (pixels, inputs), weight is (outputs, inputs) and out is (pixels, outputs).
void pointwise_forward(cudaStream_t, Gemm* gemm, void* handle, Dtype dtype, int pixels, int inputs,
                       int outputs, const void* x, const void* weight, void* out) {
  Blas{gemm, handle, dtype}.multiply({weight, true}, {x, false}, out, dtype, outputs, pixels, inputs, 0);
}

// Makes whichever gradients are not null. With `add`, the input's is added to what `grad_x` holds.
void pointwise_backward(cudaStream_t, Gemm* gemm, void* handle, Dtype dtype, int pixels, int inputs,
                        int outputs, const void* grad, const void* x, const void* weight, void* grad_x,
                        bool add, void* grad_weight, Dtype grad_weight_dtype) {
  const Blas blas = {gemm, handle, dtype};
  if (grad_weight) {
    blas.multiply({x, false}, {grad, true}, grad_weight, grad_weight_dtype, inputs, outputs, pixels, 0);
  }
  if (grad_x) blas.multiply({weight, false}, {grad, false}, grad_x, dtype, inputs, pixels, outputs, add);
}

// `product` holds fold x fold blocks of (outputs, inputs).
__global__ void sum_diagonal_kernel(const float* product, int fold, int inputs, int outputs, float* sums) {
  const int at = blockIdx.x * blockDim.x + threadIdx.x;
  if (at >= inputs * outputs) return;
  float sum = 0;
  for (int block = 0; block < fold; ++block) {
    sum += product[((block * outputs + at / inputs) * fold + block) * inputs + at % inputs];
  }
  sums[at] = sum;
}

// The gradient of a small weight, for which cuBLAS has only slow kernels. With `fold` pixels side by side in a
// row, the product is larger and reads no more. `scratch` has room for it.
void folded_weight_gradient(cudaStream_t stream, Gemm* gemm, void* handle, Dtype dtype, int pixels, int inputs,
                            int outputs, const void* grad, const void* x, int fold, float* scratch, float* grad_weight) {
  Blas{gemm, handle, dtype}.multiply({x, false}, {grad, true}, scratch, Dtype::float32, fold * inputs,
                                     fold * outputs, pixels / fold, 0);
  launch(sum_diagonal_kernel, ceil_div(inputs * outputs, 256), 256, 0, stream, scratch, fold, inputs, outputs,
         grad_weight);
}

// Sends the handle's next products to `stream`. torch sets both again whenever it takes the handle.
void bind_blas(cudaStream_t stream, int (*set_stream)(void*, cudaStream_t), int (*set_workspace)(void*, void*, size_t),
               void* handle, void* workspace, size_t bytes) {
  if (set_stream(handle, stream) != 0 || set_workspace(handle, workspace, bytes) != 0) throw cudaErrorUnknown;
}

struct Cast {
  const float* from;
  int64_t count;  // a multiple of 4
  void* to;
};

struct Casts {
  Cast each[4];
};

template <typename T>
__global__ void cast_weights_kernel(const __grid_constant__ Casts casts) {
  const Cast& cast = casts.each[blockIdx.y];
  for (int64_t at = 4 * (blockIdx.x * blockDim.x + threadIdx.x); at < cast.count; at += 4 * gridDim.x * blockDim.x) {
    const Vec<float, 4> values = {cast.from[at], cast.from[at + 1], cast.from[at + 2], cast.from[at + 3]};
    store(static_cast<T*>(cast.to) + at, values);
  }
}

// A bottleneck's weights, as autocast would cast them. Without a shortcut, the fourth count is 0.
void cast_weights(cudaStream_t stream, Dtype dtype, const float* from0, int64_t count0, void* to0, const float* from1,
                  int64_t count1, void* to1, const float* from2, int64_t count2, void* to2, const float* from3,
                  int64_t count3, void* to3) {
  const Casts casts = {{{from0, count0, to0}, {from1, count1, to1}, {from2, count2, to2}, {from3, count3, to3}}};
  const dim3 grid(std::min<int64_t>(ceil_div(count1, 4 * 256), 1024), count3 ? 4 : 3);
  launch(dtype == Dtype::float16 ? cast_weights_kernel<__half> : cast_weights_kernel<__nv_bfloat16>, grid, 256, 0,
         stream, casts);
}

}  // namespace

WSSEG_EXPORT(bind_blas)
WSSEG_EXPORT(cast_weights)
WSSEG_EXPORT(folded_weight_gradient)
WSSEG_EXPORT(pointwise_forward)
WSSEG_EXPORT(pointwise_backward)

}  // namespace wsseg
