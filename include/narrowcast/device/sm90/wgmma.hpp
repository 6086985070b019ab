// A warpgroup's matrix instruction: 64 rows by N columns, over 32 bytes of K.
#pragma once

#include <cstdint>

#include "narrowcast/device/sm90/barrier.hpp"
#include "narrowcast/scheme.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::device::sm90 {

// Sum 4j + 2h + e of lane l in warp w is row 16w + l / 4 + 8h, and column 8j + 2(l % 4) + e.
// They are int32 for int8 operands, and else fp32.
template <int Columns>
using Accumulator = uint32_t[Columns / 2];

// Rows of 128 bytes as TMA swizzles them, from a multiple of 1024.
class SharedRows {
 public:
  NC_DEVICE explicit SharedRows(const void* first)
      : sixteenths_((shared_address(first) & kInBlock) / 16), block_(shared_address(first) & ~kInBlock) {}

  NC_DEVICE void move(int bytes) { sixteenths_ += bytes / 16; }

  NC_DEVICE uint32_t address() const { return block_ + sixteenths_ * 16; }

  NC_DEVICE uint64_t descriptor(uint32_t byte) const {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62 | uint64_t{1024 / 16} << 32;
    return kSwizzled | (sixteenths_ + byte / 16);
  }

 private:
  // An address's higher bits name the block in its cluster. A descriptor has no room for them.
  static constexpr uint32_t kInBlock = 0x3FFFF;

  uint32_t sixteenths_;
  uint32_t block_;
};

// Keeps the compiler from moving a register's other uses across this point.
NC_DEVICE void pin(uint32_t& value) { asm volatile("" : "+r"(value)::"memory"); }

template <int N>
NC_DEVICE void pin(uint32_t (&registers)[N]) {
  NC_UNROLL
  for (uint32_t& value : registers) pin(value);
}

NC_DEVICE void mma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
NC_DEVICE void mma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
NC_DEVICE void mma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// The sums come after the other operands, so that each width's list extends the one before.
#define NC_NAMES_16 "%3, %4, %5, %6, %7, %8, %9, %10"
#define NC_NAMES_32 NC_NAMES_16 ", %11, %12, %13, %14, %15, %16, %17, %18"
#define NC_NAMES_48 NC_NAMES_32 ", %19, %20, %21, %22, %23, %24, %25, %26"
#define NC_NAMES_64 NC_NAMES_48 ", %27, %28, %29, %30, %31, %32, %33, %34"
#define NC_NAMES_80 NC_NAMES_64 ", %35, %36, %37, %38, %39, %40, %41, %42"
#define NC_NAMES_96 NC_NAMES_80 ", %43, %44, %45, %46, %47, %48, %49, %50"
#define NC_NAMES_112 NC_NAMES_96 ", %51, %52, %53, %54, %55, %56, %57, %58"
#define NC_NAMES_128 NC_NAMES_112 ", %59, %60, %61, %62, %63, %64, %65, %66"
#define NC_NAMES_192                                                                 \
  NC_NAMES_128                                                                       \
  ", %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82" \
  ", %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98"
#define NC_NAMES_256                                                                                \
  NC_NAMES_192                                                                                      \
  ", %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114" \
  ", %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127, %128, %129, %130"
#define NC_EIGHT(i)                                                                                     \
  "+r"(d[i]), "+r"(d[(i) + 1]), "+r"(d[(i) + 2]), "+r"(d[(i) + 3]), "+r"(d[(i) + 4]), "+r"(d[(i) + 5]), \
      "+r"(d[(i) + 6]), "+r"(d[(i) + 7])
#define NC_ACCUMULATORS_16 NC_EIGHT(0)
#define NC_ACCUMULATORS_32 NC_ACCUMULATORS_16, NC_EIGHT(8)
#define NC_ACCUMULATORS_48 NC_ACCUMULATORS_32, NC_EIGHT(16)
#define NC_ACCUMULATORS_64 NC_ACCUMULATORS_48, NC_EIGHT(24)
#define NC_ACCUMULATORS_80 NC_ACCUMULATORS_64, NC_EIGHT(32)
#define NC_ACCUMULATORS_96 NC_ACCUMULATORS_80, NC_EIGHT(40)
#define NC_ACCUMULATORS_112 NC_ACCUMULATORS_96, NC_EIGHT(48)
#define NC_ACCUMULATORS_128 NC_ACCUMULATORS_112, NC_EIGHT(56)
#define NC_ACCUMULATORS_192 NC_ACCUMULATORS_128, NC_EIGHT(64), NC_EIGHT(72), NC_EIGHT(80), NC_EIGHT(88)
#define NC_ACCUMULATORS_256 NC_ACCUMULATORS_192, NC_EIGHT(96), NC_EIGHT(104), NC_EIGHT(112), NC_EIGHT(120)

#define NC_WGMMA(n, types, signs)                                                                            \
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %2, 0; wgmma.mma_async.sync.aligned.m64n" #n "k32." types \
               " {" NC_NAMES_##n "}, %0, %1, add" signs "; }"                                                \
               : "+l"(rows), "+l"(columns), "+r"(add), NC_ACCUMULATORS_##n)

#define NC_WGMMA_OF_WIDTH(n)                                                                 \
  if constexpr (Columns == (n) && F == Format::e4m3) NC_WGMMA(n, "f32.e4m3.e4m3", ", 1, 1"); \
  if constexpr (Columns == (n) && F == Format::e5m2) NC_WGMMA(n, "f32.e5m2.e5m2", ", 1, 1"); \
  if constexpr (Columns == (n) && F == Format::int8) NC_WGMMA(n, "s32.s8.s8", "")

// Starts d = rows x columns, plus d if `add` is not zero.
template <Format F, int Columns>
NC_DEVICE void mma_async(Accumulator<Columns>& d, uint64_t rows, uint64_t columns, uint32_t add) {
  static_assert(Columns == 16 || Columns == 32 || Columns == 64 || Columns == 112 || Columns == 128);
  NC_WGMMA_OF_WIDTH(16);
  NC_WGMMA_OF_WIDTH(32);
  NC_WGMMA_OF_WIDTH(64);
  NC_WGMMA_OF_WIDTH(112);
  NC_WGMMA_OF_WIDTH(128);
}

// Two 64-bit operands hold the four registers, so that the sums keep their numbers.
#define NC_WGMMA_FROM_REGISTERS(n, types, flags)                                                             \
  asm volatile(                                                                                              \
      "{ .reg .b32 r<4>; mov.b64 {r0, r1}, %0; mov.b64 {r2, r3}, %2; "                                       \
      "wgmma.mma_async.sync.aligned.m64n" #n types " {" NC_NAMES_##n "}, {r0, r1, r2, r3}, %1, " flags "; }" \
      : "+l"(low), "+l"(columns), "+l"(high), NC_ACCUMULATORS_##n)

#define NC_WGMMA_FROM_REGISTERS_OF_WIDTH(n)                        \
  if constexpr (Columns == (n) && T == DType::bf16)                \
    NC_WGMMA_FROM_REGISTERS(n, "k16.f32.bf16.bf16", "1, 1, 1, 0"); \
  if constexpr (Columns == (n) && T == DType::fp16)                \
    NC_WGMMA_FROM_REGISTERS(n, "k16.f32.f16.f16", "1, 1, 1, 0");   \
  if constexpr (Columns == (n) && T == DType::e4m3 && Adds)        \
    NC_WGMMA_FROM_REGISTERS(n, "k32.f32.e4m3.e4m3", "1, 1, 1");    \
  if constexpr (Columns == (n) && T == DType::e4m3 && !Adds)       \
  NC_WGMMA_FROM_REGISTERS(n, "k32.f32.e4m3.e4m3", "0, 1, 1")

// Starts d = rows x columns, plus d if it `Adds`. Register 2c + h of lane l in warp w holds row 16w + l / 4 +
// 8h, from byte 16c + 4(l % 4) of K on. The registers must not change until the MMA is done.
// `d` may be a wider accumulator, whose first columns it takes.
template <DType T, int Columns, bool Adds = true, int Sums>
NC_DEVICE void mma_async(uint32_t (&d)[Sums], const uint32_t* rows, uint64_t columns) {
  static_assert(Columns <= 2 * Sums && (Adds || T == DType::e4m3));
  static_assert(Columns % 16 == 0 && (Columns <= 128 || Columns == 192 || Columns == 256));
  uint64_t low = 0;
  uint64_t high = 0;
  asm("mov.b64 %0, {%2, %3}; mov.b64 %1, {%4, %5};"
      : "=l"(low), "=l"(high)
      : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]));
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(16);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(32);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(48);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(64);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(80);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(96);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(112);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(128);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(192);
  NC_WGMMA_FROM_REGISTERS_OF_WIDTH(256);
}

}  // namespace narrowcast::device::sm90
