// The elements that are narrower than a lane: bfloat16, which convolution multiplies in pairs and sums in float, and
// bytes, which it multiplies in fours and sums in int32.
#pragma once

#include <bit>
#include <cstdint>
#include <type_traits>

namespace mink {

// The upper half of a float's bits.
using Bfloat16 = int16_t;

template <class T>
constexpr bool kIsBfloat16 = std::is_same_v<T, Bfloat16>;

// Quantised features are unsigned. Their weights have this type too, and are the bits of an int8.
using Byte = uint8_t;

template <class T>
constexpr bool kIsByte = std::is_same_v<T, Byte>;

// The type of a lane, and of the epilogue's arithmetic. It carries narrow operands, and the sums of bytes, as plain bits.
template <class T>
using Sum = std::conditional_t<kIsBfloat16<T> || kIsByte<T>, float, T>;

template <class T>
constexpr int kPerLane = sizeof(Sum<T>) / sizeof(T);

inline float paired(Bfloat16 first, Bfloat16 second) {
  return std::bit_cast<float>(uint32_t{static_cast<uint16_t>(first)} | uint32_t{static_cast<uint16_t>(second)} << 16);
}

template <class T>
Sum<T> widened(T value) {
  if constexpr (kIsBfloat16<T>) return paired(0, value);
  return value;
}

// Rounds to nearest, ties to even.
template <class T>
T narrowed(Sum<T> value) {
  if constexpr (kIsBfloat16<T>) {
    constexpr uint32_t kNan = 0x7fc0'0000;
    const uint32_t bits = std::bit_cast<uint32_t>(value), rounded = bits + 0x7fff + (bits >> 16 & 1);
    return static_cast<Bfloat16>((value != value ? kNan : rounded) >> 16);
  }
  return value;
}

}  // namespace mink
