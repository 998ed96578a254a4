// The host side that every op shares: choosing an element type, launching, and exporting to Python.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

namespace wsseg {

// In step with the codes in wsseg/ops/kernels/backend.py.
enum class Dtype : int64_t { float32, float16, bfloat16, float64 };

template <typename T>
struct Type {
  using type = T;
};

// Calls body(Type<T>{}) with the element type T that `dtype` stands for.
template <typename Body>
void dispatch(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::float32: return body(Type<float>{});
    case Dtype::float16: return body(Type<__half>{});
    case Dtype::bfloat16: return body(Type<__nv_bfloat16>{});
    case Dtype::float64: return body(Type<double>{});
  }
  throw cudaErrorInvalidValue;
}

// Calls body(std::true_type{}) or body(std::false_type{}), which makes `flag` a template argument.
template <typename Body>
void dispatch(bool flag, Body&& body) {
  flag ? body(std::true_type{}) : body(std::false_type{});
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw status;
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int device, value;
  check(cudaGetDevice(&device));
  check(cudaDeviceGetAttribute(&value, attribute, device));
  return value;
}

inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// Whether all the pointers allow 16-byte accesses. A null pointer does.
template <typename... T>
bool aligned(const T*... pointers) {
  return ((reinterpret_cast<uintptr_t>(pointers) % 16 == 0) && ...);
}

// A grid for a kernel that strides over its blocks' work, however much there is.
inline unsigned grid_for(int64_t blocks) { return unsigned(std::min<int64_t>(blocks, 1 << 30)); }

// Launches and checks the launch. An empty grid is no work, and no error.
// With kCooperative, all blocks run at once, and so may wait for each other.
template <bool kCooperative = false, typename... Parameters, typename... Arguments>
void launch(void (*kernel)(Parameters...), dim3 grid, dim3 block, size_t shared_bytes, cudaStream_t stream,
            Arguments&&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (shared_bytes > 32 * 1024) {  // Static and dynamic shared memory together get 48 KiB unasked.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, int(shared_bytes)));
  }
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = block;
  config.dynamicSmemBytes = shared_bytes;
  config.stream = stream;
  cudaLaunchAttribute cooperative = {cudaLaunchAttributeCooperative};
  cooperative.val.cooperative = 1;
  config.attrs = &cooperative;
  config.numAttrs = kCooperative;
  check(cudaLaunchKernelEx(&config, kernel, static_cast<Parameters>(arguments)...));
}

namespace binding {

// Python packs a call into 8-byte slots: the device, the stream, then the launcher's own arguments.
// Each launcher describes its slots in the letters of Python's `struct`, so the two sides cannot drift.
template <typename T>
constexpr char kLetter = std::is_pointer_v<T> ? 'P' : std::is_floating_point_v<T> ? 'd' : 'q';

template <typename T>
T read_slot(const char* slots, size_t index) {
  using Stored = std::conditional_t<std::is_floating_point_v<T>, double, int64_t>;
  std::conditional_t<std::is_pointer_v<T>, T, Stored> value;
  std::memcpy(&value, slots + 8 * index, 8);
  return static_cast<T>(value);
}

template <typename... Parameters>
const char* signature(void (*)(cudaStream_t, Parameters...)) {
  static constexpr char letters[] = {'q', 'P', kLetter<Parameters>..., '\0'};
  return letters;
}

template <typename... Parameters, size_t... Index>
void unpack(void (*launcher)(Parameters...), const char* slots, std::index_sequence<Index...>) {
  launcher(read_slot<Parameters>(slots, Index + 1)...);
}

template <typename... Parameters>
int call(void (*launcher)(Parameters...), const char* slots) {
  const int device = read_slot<int>(slots, 0);
  int previous = device;
  cudaError_t status = cudaSuccess;
  try {
    check(cudaGetDevice(&previous));
    if (previous != device) check(cudaSetDevice(device));
    unpack(launcher, slots, std::index_sequence_for<Parameters...>{});
  } catch (cudaError_t error) {
    status = error;
  }
  if (previous != device) cudaSetDevice(previous);
  return status;
}

}  // namespace binding
}  // namespace wsseg

#define WSSEG_PUBLIC extern "C" __attribute__((visibility("default")))

// Makes `void name(cudaStream_t, ...)` callable from Python as `launch("name", tensor, ...)`.
// Its parameters may be pointers, integers, bools, enums and floating-point numbers.
#define WSSEG_EXPORT(name)                                                                       \
  WSSEG_PUBLIC int wsseg_##name(const char* slots) { return wsseg::binding::call(name, slots); } \
  WSSEG_PUBLIC const char* wsseg_##name##_signature() { return wsseg::binding::signature(name); }
