// The register-blocked GEMM micro-kernel, in which convolution and its weight gradient spend their time.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "cpu/elements.h"
#include "cpu/memory.h"

namespace mink {

template <class Isa, class T>
struct Lanes {
  static constexpr int kCount = Isa::kBytes / sizeof(T);
  typedef T Vector __attribute__((vector_size(Isa::kBytes), aligned(alignof(T)), may_alias));
  // The same with its natural alignment, which a function that takes it by reference may assume.
  typedef T Register __attribute__((vector_size(Isa::kBytes)));
};

// Calls `body` with `value`, which lies in [1, kMax], as a compile-time constant.
template <int kMax, class Body>
void with_constant(int value, const Body& body) {
  if constexpr (kMax > 1) {
    if (value < kMax) return with_constant<kMax - 1>(value, body);
  }
  body(std::integral_constant<int, kMax>{});
}

// Output channels, cut into panels of a few whole vectors. The last vector may reach past the last channel.
template <class Isa, class T>
class Panels {
 public:
  static constexpr int kLanes = Lanes<Isa, T>::kCount;
  static constexpr int kMaxWidth = Isa::kMaxVectors * kLanes;

  explicit Panels(int64_t channels) : channels_(channels), vectors_(ceil_div(channels, kLanes)) {}

  int64_t count() const { return ceil_div(vectors_, Isa::kMaxVectors); }
  int64_t padded_channels() const { return vectors_ * kLanes; }
  // Panels are as equal as possible: 96 channels make two panels of 48, which use the registers better than 64 and 32.
  int64_t begin(int64_t panel) const { return panel * vectors_ / count() * kLanes; }
  int64_t width(int64_t panel) const { return begin(panel + 1) - begin(panel); }
  int64_t channels(int64_t panel) const { return std::min(width(panel), channels_ - begin(panel)); }

  template <class Body>
  void with_vectors(int64_t panel, const Body& body) const {
    with_constant<Isa::kMaxVectors>(width(panel) / kLanes, body);
  }

 private:
  int64_t channels_;
  int64_t vectors_;
};

// Each row of a block needs a register for its address too, and eight of those are free.
template <class Isa, int kVectors>
constexpr int kBlockRows = std::min(8, Isa::kSums / kVectors);

// Cuts `count` rows into blocks of at most kMax and calls `body(first, rows)`, `rows` being a compile-time constant.
// The last two blocks share their rows, since a block of one has too few sums to keep the FMA units busy.
template <int kMax, class Body>
void for_each_block(int64_t count, const Body& body) {
  for (int64_t first = 0; first < count;) {
    const int64_t left = count - first;
    const int rows = left >= 2 * kMax ? kMax : left > kMax ? (left + 1) / 2 : left;
    with_constant<kMax>(rows, [&](auto constant) { body(first, constant); });
    first += rows;
  }
}

// sums(r)[:] += left(r, i) * panel[i][:], over i < depth, for each row r of the block.
// Values are broadcast from where they lie, so convolution needs no gathered copy of its input.
// `prefetch_next(i)` runs once for each cache line of i, since a burst of prefetches would stall the FMA units.
template <class Isa, class Stored, int kRows, int kVectors, class T, class Left, class Sums, class Prefetch>
void multiply_block(const Left& left, const T* panel, int64_t depth, const Sums& sums, const Prefetch& prefetch_next) {
  using Vector = typename Lanes<Isa, T>::Vector;
  using Register = typename Lanes<Isa, T>::Register;
  using Totals = typename Lanes<Isa, std::conditional_t<kIsByte<Stored>, uint32_t, T>>::Vector;
  const Vector* right = reinterpret_cast<const Vector*>(panel);
  Register block[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) block[r][v] = Register{};
  }
  for (int64_t i = 0; i < depth;) {
    prefetch_next(i);
    for (const int64_t end = std::min(depth, i + kPerLine<T>); i < end; ++i, right += kVectors) {
#pragma GCC unroll 8
      for (int r = 0; r < kRows; ++r) {
        const T value = left(r, i);
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          const Register operand = right[v];
          if constexpr (kIsBfloat16<Stored>) {
            Isa::add_pair_products(block[r][v], value, operand);
          } else if constexpr (kIsByte<Stored>) {
            Isa::add_byte_products(block[r][v], value, operand);
          } else {
            block[r][v] += value * operand;
          }
        }
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    Totals* row = reinterpret_cast<Totals*>(sums(r));
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) row[v] += (Totals)block[r][v];
  }
}

// Copies `count` values and pads them with zeros to `width`, a whole number of vectors.
template <class Isa, class T>
void copy_padded(const T* from, int64_t count, T* to, int64_t width) {
  using Vector = typename Lanes<Isa, T>::Vector;
  constexpr int kLanes = Lanes<Isa, T>::kCount;
  for (int64_t at = 0; at < width; at += kLanes) {
    if (at + kLanes <= count) {
      *reinterpret_cast<Vector*>(to + at) = *reinterpret_cast<const Vector*>(from + at);
    } else {
      for (int64_t lane = at; lane < at + kLanes; ++lane) to[lane] = lane < count ? from[lane] : T{};
    }
  }
}

}  // namespace mink
