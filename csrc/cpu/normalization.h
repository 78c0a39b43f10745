// Batch norm in training, fused with the residual and ReLU after it: two passes forward and two backward. Rows are
// summed in chunks of a fixed length, which are added in order, so results are identical at any thread count.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "cpu/instruction_sets.h"
#include "cpu/memory.h"
#include "cpu/parallel.h"
#include "cpu/products.h"

namespace mink {

// Short enough for float sums to stay accurate, and for a second look at a chunk to find it in the cache.
constexpr int64_t kChunkRows = 256;

// Runs `body(chunk, begin, end)`. A task is many chunks, so that two threads seldom wait for one fresh huge page.
template <class Body>
void for_each_chunk(int64_t rows, const Machine& machine, const Body& body) {
  constexpr int64_t kWantedTasks = 8;
  const int64_t chunks = ceil_div(rows, kChunkRows);
  const int64_t tasks = std::min(chunks, kWantedTasks * std::max(machine.threads, 1));
  with_instruction_set(machine.instruction_set, [&]<class Isa>(Isa) {
    for_each_task(tasks, machine.threads, [&](int64_t task) {
      for (int64_t chunk = task * chunks / tasks; chunk < (task + 1) * chunks / tasks; ++chunk) {
        Isa::run([&] { body(chunk, chunk * kChunkRows, std::min(rows, (chunk + 1) * kChunkRows)); });
      }
    });
  });
}

// Each channel's mean and biased variance.
template <class Stored, class T>
void channel_moments(Matrix<const Stored> input, T* mean, T* variance, const Machine& machine) {
  const int64_t channels = input.columns, chunks = ceil_div(input.rows, kChunkRows);
  // For each chunk: a rough mean, and the sums of the deviations from it and of their squares.
  std::vector<T> parts(chunks * 3 * channels);
  for_each_chunk(input.rows, machine, [&](int64_t chunk, int64_t begin, int64_t end) {
    T* __restrict centre = parts.data() + chunk * 3 * channels;
    T* __restrict sums = centre + channels;
    T* __restrict squares = sums + channels;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t c = 0; c < channels; ++c) centre[c] += widened(input.row(row)[c]);
    }
    for (int64_t c = 0; c < channels; ++c) centre[c] /= end - begin;
    for (int64_t row = begin; row < end; ++row) {
      for (int64_t c = 0; c < channels; ++c) {
        const T deviation = widened(input.row(row)[c]) - centre[c];
        sums[c] += deviation;
        squares[c] += deviation * deviation;
      }
    }
  });
  // The sums are shifted to the first chunk's mean, which avoids catastrophic cancellation.
  std::vector<double> sums(channels), squares(channels);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const T* part = parts.data() + chunk * 3 * channels;
    const double rows = std::min(kChunkRows, input.rows - chunk * kChunkRows);
    for (int64_t c = 0; c < channels; ++c) {
      const double move = static_cast<double>(part[c]) - parts[c], sum = part[channels + c];
      sums[c] += sum + rows * move;
      squares[c] += part[2 * channels + c] + move * (2 * sum + rows * move);
    }
  }
  for (int64_t c = 0; c < channels; ++c) {
    const double move = sums[c] / input.rows;
    mean[c] = parts[c] + move;
    variance[c] = std::max(squares[c] / input.rows - move * move, 0.0);
  }
}

// output = epilogue(input - mean), whose scale and shift are not null.
template <class Stored, class T>
void normalize(Matrix<const Stored> input, const T* mean, Epilogue<Stored> epilogue, Matrix<Stored> output,
               const Machine& machine) {
  for_each_chunk(input.rows, machine, [&](int64_t, int64_t begin, int64_t end) {
    const auto [scale, shift, residual, relu, _] = epilogue;
    const int64_t channels = input.columns;
    const T floor = relu ? T{0} : -std::numeric_limits<T>::infinity();
    for (int64_t at = begin * channels; at < end * channels; at += channels) {
      Stored* __restrict to = output.data + at;
      for (int64_t c = 0; c < channels; ++c) {
        T value = (widened(input.data[at + c]) - mean[c]) * scale[c] + shift[c];
        if (residual) value += widened(residual[at + c]);
        to[c] = narrowed<Stored>(value < floor ? floor : value);  // Compared in this order, NaN stays NaN.
      }
    }
  });
}

template <class T>
struct NormGradients {
  T* input;
  Sum<T>* weight;
  Sum<T>* bias;
  T* residual;  // May be null.
};

// Recovers the ReLU's mask: from its output or, if there was no residual, from the norm's bias. Both null: no ReLU.
template <class T>
struct ReluMask {
  const T* output;
  const Sum<T>* bias;
};

template <class Stored, class T>
void normalize_gradients(Matrix<const Stored> input, const T* mean, const T* inverse_std, const T* weight,
                         const Stored* gradient, ReluMask<Stored> mask, NormGradients<Stored> gradients,
                         const Machine& machine) {
  const int64_t channels = input.columns, chunks = ceil_div(input.rows, kChunkRows);
  std::vector<T> scale(channels);
  for (int64_t c = 0; c < channels; ++c) scale[c] = weight[c] * inverse_std[c];

  // Masks one row of the gradient by the ReLU. Inside a later loop, the compiler would branch and not vectorise.
  const auto pass = [&](int64_t at, Stored* __restrict to) {
    const Stored *from = gradient + at, *values = input.data + at;
    const T* scales = scale.data();
    const auto where_positive = [&](const auto& output) {
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        const Stored value = from[c];
        to[c] = output(c) <= 0 ? Stored{0} : value;
      }
    };
    if (mask.output) return where_positive([&](int64_t c) { return widened(mask.output[at + c]); });
    if (mask.bias) {
      return where_positive([&](int64_t c) { return (widened(values[c]) - mean[c]) * scales[c] + mask.bias[c]; });
    }
    where_positive([](int64_t) { return T{1}; });
  };

  // For each chunk: the sums of the masked gradient and of its products with the input, and room for one row.
  std::vector<T> parts(chunks * 2 * channels);
  std::vector<Stored> rows(chunks * channels);
  for_each_chunk(input.rows, machine, [&](int64_t chunk, int64_t begin, int64_t end) {
    T* __restrict sums = parts.data() + chunk * 2 * channels;
    T* __restrict products = sums + channels;
    for (int64_t at = begin * channels; at < end * channels; at += channels) {
      Stored* passed = gradients.residual ? gradients.residual + at : rows.data() + chunk * channels;
      pass(at, passed);
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        sums[c] += widened(passed[c]);
        products[c] += widened(passed[c]) * (widened(input.data[at + c]) - mean[c]);
      }
    }
  });
  std::vector<double> totals(2 * channels);
  for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    for (int64_t c = 0; c < 2 * channels; ++c) totals[c] += parts[chunk * 2 * channels + c];
  }
  // The input's gradient is the masked one, minus its projections onto a constant and onto the centred input.
  std::vector<T> offset(channels), slope(channels);
  for (int64_t c = 0; c < channels; ++c) {
    gradients.bias[c] = totals[c];
    gradients.weight[c] = totals[channels + c] * inverse_std[c];
    offset[c] = totals[c] / input.rows;
    slope[c] = totals[channels + c] * inverse_std[c] * inverse_std[c] / input.rows;
  }
  for_each_chunk(input.rows, machine, [&](int64_t, int64_t begin, int64_t end) {
    for (int64_t at = begin * channels; at < end * channels; at += channels) {
      Stored* to = gradients.input + at;
      if (!gradients.residual) pass(at, to);
      const Stored* passed = gradients.residual ? gradients.residual + at : to;
#pragma omp simd
      for (int64_t c = 0; c < channels; ++c) {
        const T centred = widened(input.data[at + c]) - mean[c];
        to[c] = narrowed<Stored>((widened(passed[c]) - offset[c] - centred * slope[c]) * scale[c]);
      }
    }
  });
}

}  // namespace mink
