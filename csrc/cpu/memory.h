// Views of callers' arrays, and scratch space of our own.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace mink {

constexpr int64_t kCacheLine = 64;
template <class T>
constexpr int64_t kPerLine = kCacheLine / sizeof(T);

constexpr int64_t ceil_div(int64_t value, int64_t divisor) { return (value + divisor - 1) / divisor; }
constexpr int64_t round_up(int64_t value, int64_t multiple) { return ceil_div(value, multiple) * multiple; }

// Contiguous and row-major.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t rows = 0;
  int64_t columns = 0;

  T* row(int64_t index) const { return data + index * columns; }
  int64_t size() const { return rows * columns; }
};

// Touching fresh memory 4 kB at a time can cost more than the convolution that fills it.
template <class T>
void prefer_huge_pages([[maybe_unused]] T* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t page = 2 << 20;
  const uintptr_t begin = (reinterpret_cast<uintptr_t>(data) + page - 1) / page * page;
  const uintptr_t end = reinterpret_cast<uintptr_t>(data + count) / page * page;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

// `count` zeros, on huge pages if they are many.
template <class T>
std::vector<T> large_vector(int64_t count) {
  std::vector<T> values;
  values.reserve(count);
  prefer_huge_pages(values.data(), count);
  values.resize(count);
  return values;
}

template <class T>
void prefetch(const T* data, int64_t count) {
  for (int64_t at = 0; at < count; at += kPerLine<T>) __builtin_prefetch(data + at);
}

// Aligned to a cache line and, unlike a vector, not initialised.
template <class T>
class Buffer {
 public:
  // Not an aligned `new`: glibc cannot reuse a freed block for the next of its size, so its heap keeps growing.
  explicit Buffer(int64_t count = 0) : bytes_(new char[count * sizeof(T) + kCacheLine - 1]) {
    data_ = reinterpret_cast<T*>(bytes_.get() + -reinterpret_cast<uintptr_t>(bytes_.get()) % kCacheLine);
    prefer_huge_pages(data_, count);
  }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  std::unique_ptr<char[]> bytes_;
  T* data_;
};

}  // namespace mink
