// Voxelisation, means within voxels, and the order in which a batch holds its voxels.
#pragma once

#include <bit>
#include <utility>

#include "common/hashing.h"
#include "data/points.h"

namespace mink::data {

// x, y, z and the frame.
using Cell = std::array<int32_t, 4>;
// A cell in 64 bits. It is linear in the cell, so a neighbour's key is this one plus a constant.
using Key = uint64_t;

// Packs the cells near a first one: within 2^19 along x and y, 2^15 along z and 2^7 frames.
class KeyPacker {
 public:
  explicit KeyPacker(const Cell& first) {
    for (int axis = 0; axis < 4; ++axis) lowest_[axis] = int64_t{first[axis]} - (int64_t{1} << (kBits[axis] - 1));
  }

  static constexpr Key step(int dx, int dy, int dz) {
    return Key(dx) + (Key(dy) << kBits[0]) + (Key(dz) << (kBits[0] + kBits[1]));
  }

  Key operator()(const Cell& cell) {
    Key key = 0;
    for (int axis = 3; axis >= 0; --axis) {
      const uint64_t field = cell[axis] - lowest_[axis];
      // A field is never all zeros or all ones, so that a step to a neighbour carries into no other field.
      overflow_ |= ((field - 1) | (field + 1)) >> kBits[axis];
      key = key << kBits[axis] | field;
    }
    return key;
  }

  // Whether every cell so far was near enough. If not, the keys are void.
  bool all_fit() const { return overflow_ == 0; }

 private:
  static constexpr int kBits[4] = {20, 20, 16, 8};

  int64_t lowest_[4];
  uint64_t overflow_ = 0;
};

// Numbers distinct keys by first occurrence. Unlike the engine's `Table`, it grows with the cells and not with the
// points, so that it stays in the processor's cache when a million points fall into fifty thousand voxels.
class CellNumbers {
 public:
  static constexpr int32_t kAbsent = -1;

  explicit CellNumbers(int64_t expected) {
    keys_.reserve(expected);
    rehash(std::bit_ceil<uint64_t>(std::max<int64_t>(2 * expected, 2)));
  }

  int32_t size() const { return keys_.size(); }
  const Key& operator[](int64_t number) const { return keys_[number]; }
  void prefetch(Key key) const { __builtin_prefetch(&slots_[scramble(key) >> shift_]); }
  int32_t find(Key key) const { return number_in(slots_[place_of(key)]); }

  // Usually the number of `key` if it has one, and never past the last. It takes no branch and reads no key.
  int32_t guess(Key key) const {
    const uint64_t at = scramble(key) >> shift_;
    const uint32_t first = slots_[at] ^ tag(key), second = slots_[(at + 1) & mask_] ^ tag(key);
    const uint32_t least = std::min(first, second);
    return (least - 1) & -uint32_t{least - 1 < mask_};
  }

  // The number of `key`, which is the previous `size()` if it is new.
  int32_t insert(Key key) {
    uint32_t& slot = slots_[place_of(key)];
    if (slot != 0) return number_in(slot);
    keys_.push_back(key);
    slot = tag(key) | size();
    if (keys_.size() > mask_ - mask_ / 4 - 1 && shift_ > 32) rehash(2 * slots_.size());
    return size() - 1;
  }

 private:
  // A slot has a number plus one in its low bits, or zero. Its other bits hold more of the key's hash, which spares
  // most comparisons of keys.
  uint32_t tag(Key key) const { return static_cast<uint32_t>(scramble(key) >> 8) & ~mask_; }
  int32_t number_in(uint32_t slot) const { return (slot & mask_) - 1; }

  uint64_t place_of(Key key) const {
    uint64_t at = scramble(key) >> shift_;
    while (slots_[at] != 0 && ((slots_[at] & ~mask_) != tag(key) || keys_[number_in(slots_[at])] != key)) {
      at = (at + 1) & mask_;
    }
    return at;
  }

  void rehash(uint64_t slots) {
    slots_ = large_vector<uint32_t>(slots);
    shift_ = 64 - std::countr_zero(slots), mask_ = slots - 1;
    for (int32_t number = 0; number < size(); ++number) {
      slots_[place_of(keys_[number])] = tag(keys_[number]) | (number + 1);
    }
  }

  std::vector<Key> keys_;
  std::vector<uint32_t> slots_;
  uint64_t mask_ = 0, shift_ = 0;
};

// Rounds `count` places down. Returns false if one is NaN, or if its cell or a neighbour would not fit int32.
inline bool floor_all(const double* places, int64_t count, int32_t* floors) {
  using Doubles = double __attribute__((vector_size(16)));
  using Integers = int32_t __attribute__((vector_size(8)));
  constexpr double kLimit = std::numeric_limits<int32_t>::max() - 2;
  auto all_fit = Doubles{} == Doubles{};
  const auto floor_two = [&](int64_t a, int64_t b) {
    const Doubles two = {places[a], places[b]};
    const auto fits = (two < kLimit) & (two > -kLimit);
    all_fit &= fits;
    // std::floor is a library call without SSE 4.1. Adding 1.5 * 2^52 rounds to the nearest whole number instead.
    const Doubles safe = fits ? two : Doubles{}, nearest = (safe + 0x1.8p52) - 0x1.8p52;
    const Integers result = __builtin_convertvector(nearest - (nearest > safe ? Doubles{1, 1} : Doubles{}), Integers);
    floors[a] = result[0], floors[b] = result[1];
  };
  for (int64_t at = 0; at + 1 < count; at += 2) floor_two(at, at + 1);
  if (count % 2) floor_two(count - 1, count - 1);
  return all_fit[0] && all_fit[1];
}

struct Grid {
  Vector origin, voxel_shape;
  double margin;
};

inline void to_grid(Points points, const Grid grid, double* output) {
  for (int64_t i = 0; i < points.rows; ++i) {
    for (int axis = 0; axis < 3; ++axis) {
      output[3 * i + axis] = (points.data[3 * i + axis] - grid.origin[axis]) / grid.voxel_shape[axis] + grid.margin;
    }
  }
}

// Each array has room for one voxel a point.
struct Voxels {
  Matrix<int32_t> coordinates;
  int64_t *index, *inverse, *labels;
};

// Returns the number of voxels, or -1 if a point is not finite or too far away. `frames` may be null.
inline int64_t voxelize(Points points, const int32_t* frames, const int64_t* labels, int64_t ignore_label,
                        const Grid grid, const Voxels voxels) {
  // Points go in blocks, so that their cells are computed with SIMD and the insertions find their slots prefetched.
  constexpr int64_t kBlock = 64, kMostExpected = 1 << 17;
  CellNumbers numbers(std::min(points.rows, kMostExpected));
  double origins[3 * kBlock], sides[3 * kBlock], places[3 * kBlock];
  for (int64_t at = 0; at < 3 * kBlock; ++at) origins[at] = grid.origin[at % 3], sides[at] = grid.voxel_shape[at % 3];
  int32_t floors[3 * kBlock];
  Key keys[kBlock];
  KeyPacker pack({});
  for (int64_t first = 0; first < points.rows; first += kBlock) {
    const int64_t count = std::min(kBlock, points.rows - first);
    const double* values = points.data + 3 * first;
    if (first + 2 * kBlock <= points.rows) prefetch(values + 3 * kBlock, 3 * kBlock);
    for (int64_t at = 0; at < 3 * count; ++at) places[at] = (values[at] - origins[at]) / sides[at] + grid.margin;
    if (!floor_all(places, 3 * count, floors)) return -1;
    const auto cell = [&](int64_t k) {
      return Cell{floors[3 * k], floors[3 * k + 1], floors[3 * k + 2], frames ? frames[first + k] : 0};
    };
    if (first == 0) pack = KeyPacker(cell(0));
    for (int64_t k = 0; k < count; ++k) numbers.prefetch(keys[k] = pack(cell(k)));
    if (!pack.all_fit()) return -1;
    // Points whose voxel is known and has their label need nothing more. They are sorted out with no branch.
    int64_t* inverse = voxels.inverse + first;
    uint64_t pending = ~uint64_t{0} >> (kBlock - count);
    if (first > 0) {
      for (int64_t k = 0; k < count; ++k) {
        const int32_t voxel = inverse[k] = numbers.guess(keys[k]);
        __builtin_prefetch(&numbers[voxel]), __builtin_prefetch(voxels.labels + voxel);
      }
      for (int64_t k = 0; k < count; ++k) {
        const bool is_done = (numbers[inverse[k]] == keys[k]) & (voxels.labels[inverse[k]] == labels[first + k]);
        pending ^= uint64_t{is_done} << k;
      }
    }
    for (; pending != 0; pending &= pending - 1) {
      const int64_t k = std::countr_zero(pending), point = first + k, known = numbers.size();
      const int64_t voxel = inverse[k] = numbers.insert(keys[k]);
      if (voxel == known) {
        std::memcpy(voxels.coordinates.row(voxel), floors + 3 * k, 3 * sizeof(int32_t));
        if (frames) voxels.coordinates.row(voxel)[3] = frames[point];
        voxels.index[voxel] = point;
        voxels.labels[voxel] = labels[point];
      } else if (voxels.labels[voxel] != labels[point]) {
        voxels.labels[voxel] = ignore_label;
      }
    }
  }
  return numbers.size();
}

// Calls `visit(row, column)` for each entry. Rows are too short for an inner loop, and whole columns too long for the
// cache, so it goes down each column of a block of rows.
template <class T, class Visit>
void by_columns(Matrix<T> matrix, Visit visit) {
  constexpr int64_t kBlock = 256;
  for (int64_t first = 0; first < matrix.rows; first += kBlock) {
    const int64_t end = std::min(first + kBlock, matrix.rows);
    for (int64_t column = 0; column < matrix.columns; ++column) {
      for (int64_t row = first; row < end; ++row) visit(row, column);
    }
  }
}

// Averages the rows of `values` that `inverse` puts in each voxel. They are added in the order of the points.
template <class T>
void voxel_means(Matrix<const T> values, const int64_t* inverse, Matrix<double> means) {
  std::vector<double> counts = large_vector<double>(means.rows);
  for (int64_t i = 0; i < values.rows; ++i) counts[inverse[i]] += 1;
  std::fill_n(means.data, means.size(), 0.0);
  by_columns(values, [&](int64_t i, int64_t column) { means.row(inverse[i])[column] += values.row(i)[column]; });
  by_columns(means, [&](int64_t voxel, int64_t column) { means.row(voxel)[column] /= counts[voxel]; });
}

// Writes (values - mean) / std, with a mean and a deviation for each column, to some columns of `output`.
template <class T>
void standardize(Matrix<const T> values, const double* means, const double* stds, Matrix<float> output, int64_t first) {
  by_columns(values, [&](int64_t i, int64_t column) {
    output.row(i)[first + column] = (values.row(i)[column] - means[column]) / stds[column];
  });
}

// The stable order of rows (batch index, x, y, z, ...) by x / 16, y / 16, x, y and z, found with a radix sort.
// Returns false if the rows lie so far apart that a key and a row's number do not fit 64 bits together.
inline bool column_order(Matrix<const int32_t> rows, int64_t* order) {
  if (rows.rows == 0) return true;
  int32_t low[4], high[4];
  std::copy_n(rows.row(0), 4, low);
  std::copy_n(rows.row(0), 4, high);
  for (int64_t i = 0; i < rows.rows; ++i) {
    for (int axis = 0; axis < 4; ++axis) {
      low[axis] = std::min(low[axis], rows.row(i)[axis]);
      high[axis] = std::max(high[axis], rows.row(i)[axis]);
    }
  }
  const auto bits = [&](int axis, int shift) -> int {
    return std::bit_width<uint64_t>(int64_t{high[axis] >> shift} - (low[axis] >> shift));
  };
  const int row_bits = std::bit_width<uint64_t>(rows.rows), y_bits = bits(2, 4), z_bits = bits(3, 0);
  const int key_bits = bits(1, 4) + y_bits + 8 + z_bits;
  if (key_bits + row_bits > 64) return false;
  const Buffer<uint64_t> first(rows.rows), second(rows.rows);
  uint64_t *entries = first.data(), *sorted = second.data();
  const int64_t count = rows.rows;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t x = rows.row(i)[1], y = rows.row(i)[2], z = rows.row(i)[3];
    const uint64_t column = ((x >> 4) - (low[1] >> 4)) << y_bits | ((y >> 4) - (low[2] >> 4));
    entries[i] = ((column << 8 | (x & 15) << 4 | (y & 15)) << z_bits | (z - low[3])) << row_bits | i;
  }
  constexpr int kDigitBits = 10, kDigits = 1 << kDigitBits;
  for (int shift = row_bits; shift < row_bits + key_bits; shift += kDigitBits) {
    std::array<uint32_t, kDigits> starts{};
    for (int64_t i = 0; i < count; ++i) ++starts[(entries[i] >> shift) % kDigits];
    for (uint32_t total = 0; uint32_t& start : starts) total += std::exchange(start, total);
    for (int64_t i = 0; i < count; ++i) sorted[starts[(entries[i] >> shift) % kDigits]++] = entries[i];
    std::swap(entries, sorted);
  }
  for (int64_t i = 0; i < count; ++i) order[i] = entries[i] & ((uint64_t{1} << row_bits) - 1);
  return true;
}

}  // namespace mink::data
