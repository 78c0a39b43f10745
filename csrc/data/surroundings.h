// Input features that depend on the points nearby: the height above the ground, and the principal axes.
#pragma once

#include <numbers>

#include "cpu/parallel.h"
#include "data/voxels.h"

namespace mink::data {

// Writes [N, levels] heights. Level k has cells of 2^shifts[k] voxels, and `shifts` ascend. `frames` may be null.
// Returns false if a point is not finite or too far away.
inline bool above_ground(Points grid, const int32_t* frames, const std::vector<int>& shifts, double* heights) {
  // The cells of each level are made from those of the one before, starting from the points themselves.
  if (grid.rows == 0) return true;
  std::vector<Cell> finer(grid.rows);
  std::vector<double> finer_lowest(grid.rows);
  std::vector<int32_t> cell_of_point(grid.rows);
  for (int64_t i = 0; i < grid.rows; ++i) {
    if (!floor_all(grid.row(i), 3, finer[i].data())) return false;
    finer[i][3] = frames ? frames[i] : 0;
    finer_lowest[i] = grid.row(i)[2];
    cell_of_point[i] = i;
  }
  for (size_t level = 0; level < shifts.size(); ++level) {
    const int shift = shifts[level] - (level ? shifts[level - 1] : 0);
    const auto coarse = [&](const Cell& cell) { return Cell{cell[0] >> shift, cell[1] >> shift, 0, cell[3]}; };
    KeyPacker pack(coarse(finer[0]));
    CellNumbers numbers(finer.size() / 4);
    std::vector<Cell> cells;
    std::vector<double> lowest;
    std::vector<int32_t> parents(finer.size());
    for (size_t i = 0; i < finer.size(); ++i) {
      const Key key = pack(coarse(finer[i]));
      if (!pack.all_fit()) return false;
      const size_t parent = parents[i] = numbers.insert(key);
      if (parent == cells.size()) cells.push_back(coarse(finer[i])), lowest.push_back(finer_lowest[i]);
      lowest[parent] = std::min(lowest[parent], finer_lowest[i]);
    }
    // A morphological opening: the minimum over each cell's 3 x 3 neighbourhood, and then the maximum of that.
    std::vector<std::pair<int32_t, int32_t>> neighbours;
    for (int32_t own = 0; own < numbers.size(); ++own) {
      for (const auto& [dx, dy] : {std::pair{0, 1}, {1, -1}, {1, 0}, {1, 1}}) {
        const int32_t other = numbers.find(pack(cells[own]) + KeyPacker::step(dx, dy, 0));
        if (other != CellNumbers::kAbsent) neighbours.emplace_back(own, other);
      }
    }
    const auto filter = [&](const std::vector<double>& values, auto choose) {
      std::vector<double> result = values;
      for (const auto& [a, b] : neighbours) {
        result[a] = choose(result[a], values[b]);
        result[b] = choose(result[b], values[a]);
      }
      return result;
    };
    const std::vector<double> ground = filter(filter(lowest, std::ranges::min), std::ranges::max);
    for (int64_t i = 0; i < grid.rows; ++i) {
      cell_of_point[i] = parents[cell_of_point[i]];
      heights[i * shifts.size() + level] = grid.row(i)[2] - ground[cell_of_point[i]];
    }
    finer = std::move(cells);
    finer_lowest = std::move(lowest);
  }
  return true;
}

// The count, the sums and the sums of products (upper triangle) of points, measured from a voxel's corner.
struct Moments {
  double count = 0;
  Vector sums{};
  std::array<double, 6> products{};

  void add_point(const Vector& point) {
    count += 1;
    for (int i = 0, k = 0; i < 3; ++i) {
      sums[i] += point[i];
      for (int j = i; j < 3; ++j) products[k++] += point[i] * point[j];
    }
  }

  // Adds the points of the voxel at `offset`. On an exactly vertical plane, rounding decides the normal's sign, so
  // the terms are added in the order of the twin's convolution.
  void add_neighbour(const Moments& other, const Vector& offset) {
    count += other.count;
    for (int i = 0, k = 0; i < 3; ++i) {
      sums[i] += other.count * offset[i] + other.sums[i];
      for (int j = i; j < 3; ++j, ++k) {
        double sum = other.count * offset[i] * offset[j];
        sum = i == j ? sum + 2 * other.sums[i] * offset[i] : sum + other.sums[i] * offset[j] + other.sums[j] * offset[i];
        products[k] += sum + other.products[k];
      }
    }
  }

  Matrix3 covariance() const {
    const Vector mean = {sums[0] / count, sums[1] / count, sums[2] / count};
    Matrix3 result;
    for (int i = 0, k = 0; i < 3; ++i) {
      for (int j = i; j < 3; ++j) result[i][j] = result[j][i] = products[k++] / count - mean[i] * mean[j];
    }
    return result;
  }
};

inline double dot(const Vector& a, const Vector& b) { return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]; }

inline Vector cross(const Vector& a, const Vector& b) {
  return {a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]};
}

inline Matrix3 minus_identity_times(Matrix3 matrix, double factor) {
  for (int i = 0; i < 3; ++i) matrix[i][i] -= factor;
  return matrix;
}

// The three invariants of a symmetric matrix from which its eigenvalues follow in closed form.
struct Spectrum {
  double mean, size, determinant;

  static Spectrum of(const Matrix3& matrix) {
    const double mean = (matrix[0][0] + matrix[1][1] + matrix[2][2]) / 3;
    const Matrix3 centred = minus_identity_times(matrix, mean);
    double squares = 0;
    for (const Vector& row : centred) {
      for (const double entry : row) squares += entry * entry;
    }
    return {mean, std::sqrt(squares / 6), dot(centred[0], cross(centred[1], centred[2]))};
  }

  // In ascending order.
  Vector eigenvalues() const {
    const double angle = std::acos(std::clamp(determinant / (2 * std::pow(size, 3) + 1e-300), -1.0, 1.0)) / 3;
    const auto value = [&](int k) { return mean + 2 * size * std::cos(angle + k * (2 * std::numbers::pi / 3)); };
    return {value(1), value(2), value(0)};
  }
};

// It is orthogonal to all rows of (matrix - value), and the longest of their cross products is the most accurate.
inline Vector eigenvector(const Matrix3& matrix, double value) {
  const Matrix3 rows = minus_identity_times(matrix, value);
  const Vector products[3] = {cross(rows[0], rows[2]), cross(rows[1], rows[0]), cross(rows[2], rows[1])};
  const Vector lengths = {dot(products[0], products[0]), dot(products[1], products[1]), dot(products[2], products[2])};
  const int longer = lengths[1] > lengths[0];
  return products[std::max(longer, 2 * (lengths[2] > lengths[longer]))];
}

// Sums the moments of the 3 x 3 x 3 voxels about each of some distinct voxels.
class Neighbourhoods {
 public:
  // `own` has each voxel's own moments, and must outlive this.
  Neighbourhoods(Matrix<const int32_t> voxels, const std::vector<Moments>& own)
      : own_(own),
        numbers_(2 * voxels.rows),
        filter_(large_vector<uint8_t>(std::bit_ceil<uint64_t>(24 * voxels.rows) + kRun)),
        shift_(64 - std::countr_zero(filter_.size() - kRun)) {
    const auto cell = [&](int64_t voxel) {
      const int32_t* row = voxels.row(voxel);
      return Cell{row[0], row[1], row[2], voxels.columns > 3 ? row[3] : 0};
    };
    KeyPacker pack(cell(0));
    for (int64_t voxel = 0; voxel < voxels.rows; ++voxel) {
      const Key key = pack(cell(voxel));
      if (!pack.all_fit()) return;
      numbers_.insert(key);
      filter_[place_in_filter(key)] = 1;
    }
    for (int k = 0; k < kOffsets; ++k) {
      const int x = k % 3 - 1, y = k / 3 % 3 - 1, z = k / 9 - 1;
      steps_[k] = KeyPacker::step(x, y, z), offsets_[k] = {1.0 * x, 1.0 * y, 1.0 * z};
    }
  }

  // False if the voxels lie too far apart, or repeat.
  bool is_complete() const { return static_cast<size_t>(numbers_.size()) == own_.size(); }

  Moments about(int64_t voxel) const {
    const Key key = numbers_[voxel];
    uint32_t candidates = 0;
#pragma GCC unroll 27
    for (int k = 0; k < kOffsets; ++k) candidates |= uint32_t{filter_[place_in_filter(key + steps_[k])]} << k;
    // All look-ups come before the sums, so that their cache misses overlap.
    int32_t places[kOffsets], others[kOffsets], count = 0;
    for (; candidates != 0; candidates &= candidates - 1, ++count) {
      others[count] = numbers_.guess(key + steps_[places[count] = std::countr_zero(candidates)]);
      __builtin_prefetch(&own_[others[count]].count), __builtin_prefetch(&own_[others[count]].products[5]);
    }
    Moments near;
    for (int at = 0; at < count; ++at) {
      const Key wanted = key + steps_[places[at]];
      if (numbers_[others[at]] != wanted && (others[at] = numbers_.find(wanted)) == CellNumbers::kAbsent) continue;
      near.add_neighbour(own_[others[at]], offsets_[places[at]]);
    }
    return near;
  }

 private:
  static constexpr int kOffsets = 27, kRun = 32;

  // Cells that follow one another along x get adjacent places, so that nearby voxels ask for the same cache lines.
  uint64_t place_in_filter(Key key) const { return (((key / kRun) * 0x9e3779b97f4a7c15) >> shift_) + key % kRun; }

  const std::vector<Moments>& own_;
  CellNumbers numbers_;
  // Most neighbours are absent. A Bloom filter with one hash rules those out with no branch to mispredict.
  std::vector<uint8_t> filter_;
  int shift_;
  Key steps_[kOffsets];
  Vector offsets_[kOffsets];
};

// Writes [M, 3] spreads and normals for the distinct `voxels` [M, 3 or 4], which the points of `grid` lie in.
// Returns false if the voxels lie too far apart.
inline bool local_shapes(Points grid, Matrix<const int32_t> voxels, const int64_t* inverse, const Vector sides,
                         double thinnest, double* spreads, double* normals, int threads) {
  if (voxels.rows == 0) return true;
  std::vector<Moments> own = large_vector<Moments>(voxels.rows);
  for (int64_t i = 0; i < grid.rows; ++i) {
    const double* point = grid.row(i);
    const int32_t* corner = voxels.row(inverse[i]);
    own[inverse[i]].add_point({point[0] - corner[0], point[1] - corner[1], point[2] - corner[2]});
  }
  const Neighbourhoods neighbourhoods(voxels, own);
  if (!neighbourhoods.is_complete()) return false;
  const double longest_side = std::ranges::max(sides);
  const Vector stretch = {sides[0] / longest_side, sides[1] / longest_side, sides[2] / longest_side};
  // Each stage is a chain of slow operations. Going through a block stage by stage lets several voxels overlap.
  static constexpr int64_t kBlock = 64;
  for_each_task(ceil_div(voxels.rows, kBlock), threads, [&](int64_t block) {
    const int64_t first = block * kBlock, count = std::min(kBlock, voxels.rows - first);
    Moments near[kBlock];
    Matrix3 covariances[kBlock];
    Spectrum spectra[kBlock];
    Vector variances[kBlock];
    for (int64_t k = 0; k < count; ++k) near[k] = neighbourhoods.about(first + k);
    for (int64_t k = 0; k < count; ++k) spectra[k] = Spectrum::of(covariances[k] = near[k].covariance());
    for (int64_t k = 0; k < count; ++k) variances[k] = spectra[k].eigenvalues();
    for (int64_t k = 0, voxel = first; k < count; ++k, ++voxel) {
      Vector normal = eigenvector(covariances[k], variances[k][0]);
      for (int axis = 0; axis < 3; ++axis) {
        spreads[3 * voxel + axis] = std::sqrt(std::max(variances[k][axis], 0.0));
        normal[axis] /= stretch[axis];
      }
      const double length = (1 - 2 * (normal[2] < 0)) * (std::sqrt(dot(normal, normal)) + 1e-300);
      const double is_plane = spreads[3 * voxel + 1] > thinnest;
      for (int axis = 0; axis < 3; ++axis) normals[3 * voxel + axis] = normal[axis] / length * is_plane;
    }
  });
  return true;
}

}  // namespace mink::data
