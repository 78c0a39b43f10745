// One source for every CPU. `Isa::run(body)` inlines all that `body` calls into a function compiled for that
// instruction set. Nothing else in the library uses wider instructions, so one build runs anywhere.
#pragma once

#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace mink {

// The instruction sets that this CPU has, fastest first.
std::vector<std::string> supported_instruction_sets();

// Throws unless this CPU has the instruction set.
void require_instruction_set(const std::string& name);

// Whether the instruction set multiplies bfloat16 (see `with_bfloat16`). For the others, callers widen to float.
bool multiplies_bfloat16(const std::string& name);

// Whether it multiplies bytes (see `with_bytes`).
bool multiplies_bytes(const std::string& name);

// kBytes is a vector's size. A block of sums takes kSums registers and is at most kMaxVectors wide, which leaves
// room for one row of the other operand.
struct Portable {
  static constexpr int kBytes = 16, kSums = 12, kMaxVectors = 2;

  // Each lane of `sums` gains the dot product of the bfloat16 pair `left` with that lane's pair in `right`.
  template <class Vector>
  static void add_pair_products(Vector& sums, const float& left, const Vector& right) {
    typedef uint32_t Bits __attribute__((vector_size(kBytes)));
    const uint32_t pair = std::bit_cast<uint32_t>(left);
    sums += std::bit_cast<float>(pair & 0xffff'0000) * (Vector)((Bits)right & 0xffff'0000);
    sums += std::bit_cast<float>(pair << 16) * (Vector)((Bits)right << 16);
  }

  // Each int32 lane of `sums` gains the dot product of the four unsigned bytes `left` with its signed ones in `right`.
  template <class Vector>
  static void add_byte_products(Vector& sums, const float& left, const Vector& right) {
    typedef uint32_t Bits __attribute__((vector_size(kBytes)));
    typedef int32_t Signed __attribute__((vector_size(kBytes)));
    Bits total = (Bits)sums;
    for (int bit = 0; bit < 32; bit += 8) {
      total += (std::bit_cast<uint32_t>(left) >> bit & 0xff) * (Bits)((Signed)((Bits)right << (24 - bit)) >> 24);
    }
    sums = (Vector)total;
  }

  template <class Body>
  [[gnu::flatten, gnu::noinline]] static void run(const Body& body) {
    body();
  }
};

#ifdef __x86_64__
struct Avx2 {
  static constexpr int kBytes = 32, kSums = 12, kMaxVectors = 3;

  template <class Body>
  [[gnu::flatten, gnu::noinline, gnu::target("avx2,fma")]] static void run(const Body& body) {
    body();
  }
};

struct Avx512 {
  static constexpr int kBytes = 64, kSums = 24, kMaxVectors = 4;

  template <class Body>
  [[gnu::flatten, gnu::noinline, gnu::target("avx512f,avx512vl,avx2,fma")]] static void run(const Body& body) {
    body();
  }
};

struct Avx512Bf16 : Avx512 {
  template <class Vector>
  [[gnu::target("avx512f,avx512bf16")]] static void add_pair_products(Vector& sums, const float& left,
                                                                      const Vector& right) {
    sums = _mm512_dpbf16_ps(sums, (__m512bh)_mm512_set1_ps(left), (__m512bh)right);
  }

  template <class Body>
  [[gnu::flatten, gnu::noinline, gnu::target("avx512f,avx512vl,avx512bw,avx512bf16,avx2,fma")]] static void run(
      const Body& body) {
    body();
  }
};

struct Avx512Vnni : Avx512 {
  template <class Vector>
  [[gnu::target("avx512f,avx512vnni")]] static void add_byte_products(Vector& sums, const float& left,
                                                                      const Vector& right) {
#ifdef __clang__
    sums = (Vector)_mm512_dpbusd_epi32((__m512i)sums, (__m512i)_mm512_set1_ps(left), (__m512i)right);
#else
    // With the intrinsic, GCC copies the sums between registers. With this, Clang is five times slower.
    __m512 total = sums;
    asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(_mm512_set1_ps(left)), "v"((__m512)right));
    sums = total;
#endif
  }

  template <class Body>
  [[gnu::flatten, gnu::noinline, gnu::target("avx512f,avx512vl,avx512bw,avx512vnni,avx2,fma")]] static void run(
      const Body& body) {
    body();
  }
};
#endif

#ifdef __aarch64__
// Every 64-bit ARM has it. Its vectors are the portable ones, but it has twice as many registers for them.
struct Neon {
  static constexpr int kBytes = 16, kSums = 24, kMaxVectors = 4;

  template <class Body>
  [[gnu::flatten, gnu::noinline]] static void run(const Body& body) {
    body();
  }
};
#endif

// Calls `body` with the tag of the named instruction set.
template <class Body>
auto with_instruction_set(const std::string& name, const Body& body) {
  require_instruction_set(name);
#ifdef __x86_64__
  if (name == "avx512") return body(Avx512{});
  if (name == "avx2") return body(Avx2{});
#endif
#ifdef __aarch64__
  if (name == "neon") return body(Neon{});
#endif
  return body(Portable{});
}

// The same, for the tags that have `add_pair_products`.
template <class Body>
auto with_bfloat16(const std::string& name, const Body& body) {
  if (!multiplies_bfloat16(name)) throw std::invalid_argument("this CPU's '" + name + "' cannot multiply bfloat16");
#ifdef __x86_64__
  if (name == "avx512") return body(Avx512Bf16{});
#endif
  return body(Portable{});
}

// The same, for the tags that have `add_byte_products`.
template <class Body>
auto with_bytes(const std::string& name, const Body& body) {
  if (!multiplies_bytes(name)) throw std::invalid_argument("this CPU's '" + name + "' cannot multiply bytes");
#ifdef __x86_64__
  if (name == "avx512") return body(Avx512Vnni{});
#endif
  return body(Portable{});
}

}  // namespace mink
