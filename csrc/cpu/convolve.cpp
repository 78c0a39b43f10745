// Forward pass, input gradient and transposed convolution, as a fused gather, matrix multiplication and scatter.
// One task owns one panel (a few vectors of output channels) of one tile of output rows, and adds the kernel offsets
// into it in order. So there are no atomics, and no multiplication is wasted on padding rows.
#include <algorithm>
#include <cstring>
#include <limits>

#include "cpu/block.h"
#include "cpu/instruction_sets.h"
#include "cpu/parallel.h"
#include "cpu/products.h"

namespace mink {
namespace {

// Long tiles reuse each offset's weights more, but their sums must stay in L2 and every thread needs some.
constexpr int64_t kMinTileRows = 256;
constexpr int64_t kMaxTileRows = 2048;
constexpr int64_t kWantedTasks = 32;
constexpr int64_t kRowsAhead = 8;
// More prefetches at once than this only wait for one another.
constexpr int64_t kMaxLinesAStep = 8;

template <class T>
int64_t columns_of(Parts<T> parts) {
  int64_t columns = 0;
  for (const Matrix<const T>& part : parts) columns += part.columns;
  return columns;
}

template <class Isa, class Stored>
class Convolution {
  using T = Sum<Stored>;

 public:
  Convolution(const Pairs& pairs, Parts<T> input, Weights<Stored> weights, Epilogue<Stored> epilogue,
              Matrix<Stored> output)
      : pairs_(pairs),
        input_(input),
        depth_(columns_of(input)),
        weights_(weights),
        epilogue_(epilogue),
        output_(output),
        panels_(output.columns),
        packed_(pairs.offsets() * depth_ * panels_.padded_channels()) {}

  void run(int threads) const {
    const int64_t panels = panels_.count();
    for_each_task(pairs_.offsets() * panels, threads, [&](int64_t task) {
      if (!pairs_.at(task / panels).empty()) Isa::run([&] { pack(task / panels, task % panels); });
    });

    const int64_t tile_rows = std::clamp(ceil_div(output_.rows * panels, kWantedTasks), kMinTileRows, kMaxTileRows);
    const int64_t tiles = ceil_div(output_.rows, tile_rows), band = std::max(threads, 1);
    for_each_task<T>(tiles * panels, threads, tile_rows * Panels<Isa, T>::kMaxWidth, [&](int64_t task, T* sums) {
      // Neighbouring tasks run at the same time. On different tiles they share no page faults, and reuse their input.
      const int64_t first_tile = task / (band * panels) * band, place = task % (band * panels);
      const int64_t band_tiles = std::min(band, tiles - first_tile);
      const int64_t tile = first_tile + place % band_tiles, panel = place / band_tiles;
      const int64_t begin = tile * output_.rows / tiles, end = (tile + 1) * output_.rows / tiles;
      std::fill_n(sums, (end - begin) * panels_.width(panel), T{});
      panels_.with_vectors(panel, [&](auto vectors) {
        for (int64_t offset = 0; offset < pairs_.offsets(); ++offset) {
          const std::span<const Pair> pairs = pairs_.at(offset, begin, end);
          if (pairs.empty()) continue;
          const T* weights = packed(offset, panel);
          for (const Matrix<const T>& part : input_) {
            Isa::run([&] { add<vectors.value>(pairs, part, weights, begin, sums); });
            weights += part.columns * panels_.width(panel);
          }
        }
      });
      if constexpr (kIsByte<Stored>) {
        Isa::run([&] { store_bytes(sums, begin, end, panel); });
      } else {
        Isa::run([&] { store(sums, begin, end, panel); });
      }
    });
  }

 private:
  // [in, width of the panel]
  T* packed(int64_t offset, int64_t panel) const {
    return &packed_[(panels_.begin(panel) * pairs_.offsets() + offset * panels_.width(panel)) * depth_];
  }

  const T* packed_end() const { return packed(pairs_.offsets(), panels_.count() - 1); }

  void pack(int64_t offset, int64_t panel) const {
    const int64_t width = panels_.width(panel), channels = panels_.channels(panel);
    const auto [data, offset_stride, in_stride, out_stride] = weights_;
    const Stored* from = data + offset * offset_stride + panels_.begin(panel) * out_stride;
    const auto operand = [from, step = in_stride](int64_t in, int64_t at) {
      if constexpr (kIsBfloat16<Stored>) {
        return paired(from[2 * in * step + at], from[(2 * in + 1) * step + at]);
      } else if constexpr (kIsByte<Stored>) {
        const auto byte = [&](int place) { return uint32_t{from[(4 * in + place) * step + at]} << 8 * place; };
        return std::bit_cast<float>(byte(0) | byte(1) | byte(2) | byte(3));
      } else {
        return from[in * step + at];
      }
    };
    T* __restrict to = packed(offset, panel);
    if (channels < width) std::fill_n(to, depth_ * width, T{});
    if (out_stride == 1) {
      for (int64_t in = 0; in < depth_; ++in) {
        for (int64_t out = 0; out < channels; ++out) to[in * width + out] = operand(in, out);
      }
      return;
    }
    // Transposing a cache line's worth of rows at a time keeps both sides in L1.
    for (int64_t strip = 0; strip < depth_; strip += kPerLine<T>) {
      const int64_t end = std::min(depth_, strip + kPerLine<T>);
      for (int64_t out = 0; out < channels; ++out) {
        for (int64_t in = strip; in < end; ++in) to[in * width + out] = operand(in, out * out_stride);
      }
    }
  }

  template <int kVectors>
  void add(std::span<const Pair> pairs, const Matrix<const T> input, const T* weights, int64_t tile_begin,
           T* sums) const {
    constexpr int kRows = kBlockRows<Isa, kVectors>;
    constexpr int64_t kWidth = kVectors * Panels<Isa, T>::kLanes;
    const int64_t count = pairs.size();
    // The next weights follow these in memory, and are prefetched into L2 meanwhile.
    const T* coming = weights + input.columns * kWidth;
    const T* const coming_end = coming + std::min(input.columns * kWidth, packed_end() - coming);
    const int64_t lines = std::min(kMaxLinesAStep, ceil_div(kWidth, ceil_div(count, kRows)));
    for_each_block<kRows>(count, [&](int64_t first, auto rows) {
      // Input rows are scattered, so the hardware prefetcher cannot predict those of the next block.
      const T *own[rows.value], *next[rows.value];
#pragma GCC unroll 8
      for (int r = 0; r < rows.value; ++r) {
        own[r] = input.row(pairs[first + r].source);
        next[r] = input.row(pairs[std::min(count - 1, first + rows + r)].source);
      }
      multiply_block<Isa, Stored, rows.value, kVectors>(
          [&](int r, int64_t in) { return own[r][in]; }, weights, input.columns,
          [&](int r) { return sums + (pairs[first + r].target - tile_begin) * kWidth; },
          [&](int64_t in) {
            for (const T* row : next) __builtin_prefetch(row + in);
            for (int64_t line = 0; line < lines && coming < coming_end; ++line, coming += kPerLine<T>) {
              __builtin_prefetch(coming, 0, 2);
            }
          });
    });
  }

  void store(const T* sums, int64_t begin, int64_t end, int64_t panel) const {
    const int64_t first = panels_.begin(panel), width = panels_.width(panel), channels = panels_.channels(panel);
    T scale[Panels<Isa, T>::kMaxWidth], shift[Panels<Isa, T>::kMaxWidth];
    for (int64_t c = 0; c < channels; ++c) {
      scale[c] = epilogue_.scale ? epilogue_.scale[first + c] : T{1};
      shift[c] = epilogue_.shift ? epilogue_.shift[first + c] : T{0};
    }
    const Stored* residual = epilogue_.residual;
    const T floor = epilogue_.relu ? T{0} : -std::numeric_limits<T>::infinity();
    for (int64_t row = begin; row < end; ++row, sums += width) {
      const int64_t at = row * output_.columns + first;
      Stored* __restrict to = output_.data + at;
      // A panel is a short piece of each row, which the hardware prefetcher does not follow.
      if (row + kRowsAhead < end) prefetch(to + kRowsAhead * output_.columns, channels);
      for (int64_t c = 0; c < channels; ++c) {
        T value = sums[c] * scale[c] + shift[c];
        if (residual) value += widened(residual[at + c]);
        to[c] = narrowed<Stored>(value < floor ? floor : value);  // Compared in this order, NaN stays NaN.
      }
    }
  }

  // The same for bytes, which are rounded and saturate. The compiler would not vectorise that by itself.
  void store_bytes(const T* sums, int64_t begin, int64_t end, int64_t panel) const {
    constexpr int kLanes = Panels<Isa, T>::kLanes;
    using Floats = typename Lanes<Isa, T>::Vector;
    using Integers = typename Lanes<Isa, int32_t>::Vector;
    typedef Byte Bytes __attribute__((vector_size(kLanes)));
    const int64_t first = panels_.begin(panel), width = panels_.width(panel), channels = panels_.channels(panel);
    Floats scale[Isa::kMaxVectors]{}, shift[Isa::kMaxVectors]{}, step[Isa::kMaxVectors]{};
    for (int64_t c = 0; c < channels; ++c) {
      scale[c / kLanes][c % kLanes] = epilogue_.scale ? epilogue_.scale[first + c] : 1;
      shift[c / kLanes][c % kLanes] = (epilogue_.shift ? epilogue_.shift[first + c] : 0) + 0.5f;
      step[c / kLanes][c % kLanes] = epilogue_.residual_scale ? epilogue_.residual_scale[first + c] : 1;
    }
    const Byte* const residual = epilogue_.residual;
    const Matrix<Byte> output = output_;
    for (int64_t row = begin; row < end; ++row, sums += width) {
      const auto finish = [&](int64_t v, auto count) {
        const int64_t at = row * output.columns + first + v * kLanes;
        Floats value = __builtin_convertvector(reinterpret_cast<const Integers*>(sums)[v], Floats) * scale[v] + shift[v];
        Bytes bytes{};
        if (residual) {
          std::memcpy(&bytes, residual + at, count);
          value += __builtin_convertvector(__builtin_convertvector(bytes, Integers), Floats) * step[v];
        }
        value = value > 0 ? value : 0;  // Also for NaN, whose conversion is undefined.
        bytes = __builtin_convertvector(__builtin_convertvector(value < 255 ? value : 255, Integers), Bytes);
        std::memcpy(output.data + at, &bytes, count);
      };
      if (row + kRowsAhead < end) prefetch(output.row(row + kRowsAhead) + first, channels);
      for (int64_t v = 0; v < channels / kLanes; ++v) finish(v, std::integral_constant<int, kLanes>{});
      if (channels % kLanes) finish(channels / kLanes, channels % kLanes);
    }
  }

  const Pairs& pairs_;
  Parts<T> input_;
  int64_t depth_;
  Weights<Stored> weights_;
  Epilogue<Stored> epilogue_;
  Matrix<Stored> output_;
  Panels<Isa, T> panels_;
  Buffer<T> packed_;
};

}  // namespace

template <class T>
void convolve(const Pairs& pairs, Parts<Sum<T>> input, Weights<T> weights, Epilogue<T> epilogue,
              Matrix<T> output, const Machine& machine) {
  const auto run = [&]<class Isa>(Isa) {
    Convolution<Isa, T>(pairs, input, weights, epilogue, output).run(machine.threads);
  };
  if constexpr (kIsBfloat16<T>) {
    with_bfloat16(machine.instruction_set, run);
  } else if constexpr (kIsByte<T>) {
    with_bytes(machine.instruction_set, run);
  } else {
    with_instruction_set(machine.instruction_set, run);
  }
}

template void convolve(const Pairs&, Parts<float>, Weights<Byte>, Epilogue<Byte>, Matrix<Byte>, const Machine&);
template void convolve(const Pairs&, Parts<float>, Weights<Bfloat16>, Epilogue<Bfloat16>, Matrix<Bfloat16>,
                       const Machine&);
template void convolve(const Pairs&, Parts<float>, Weights<float>, Epilogue<float>, Matrix<float>,
                       const Machine&);
template void convolve(const Pairs&, Parts<double>, Weights<double>, Epilogue<double>, Matrix<double>,
                       const Machine&);

}  // namespace mink
