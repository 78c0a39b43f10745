// The matrix multiplications over a kernel map, for float, double and bfloat16. Convolution also takes bytes.
// The bindings have checked every shape.
#pragma once

#include <cstdint>
#include <span>
#include <string>

#include "cpu/elements.h"
#include "cpu/memory.h"
#include "cpu/pairs.h"

namespace mink {

struct Machine {
  std::string instruction_set;
  int threads;
};

// [offsets, in, out] with any strides, so that the input gradient can pass transposed slices without a copy.
template <class T>
struct Weights {
  const T* data;
  int64_t offset_stride;
  int64_t in_stride;
  int64_t out_stride;
};

// Applied in this order as the sums leave the cache. A null pointer skips its step.
template <class T>
struct Epilogue {
  const Sum<T>* scale;
  const Sum<T>* shift;
  const T* residual;
  bool relu;
  // A residual of bytes is multiplied by this. No other is.
  const Sum<T>* residual_scale = nullptr;
};

// Matrices with the same rows, which stand for their concatenation.
template <class T>
using Parts = std::span<const Matrix<const T>>;

// output[target] = epilogue(sum of input[source] @ weights[offset]). A column of the input is a lane of channels.
template <class T>
void convolve(const Pairs& pairs, Parts<Sum<T>> input, Weights<T> weights, Epilogue<T> epilogue,
              Matrix<T> output, const Machine& machine);

// result[offset] = sum of outer(input[source], gradient[target]), contiguous as [offsets, in, out]
template <class T>
void weight_gradient(const Pairs& pairs, Matrix<const T> input, Matrix<const T> gradient, Sum<T>* result,
                     const Machine& machine);

// Runs independent float multiply-adds on every thread and returns the number of FLOPs.
double spin_multiply_adds(int64_t rounds, const Machine& machine);

}  // namespace mink
