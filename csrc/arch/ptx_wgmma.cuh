// wgmma, the asynchronous matrix product of a warpgroup on sm_90a.
#pragma once

#include "arch/types.cuh"

namespace ad {

// Must come between ordinary writes to registers and the products that use them.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving any use of a register across this point.
DEVICE void fence_operand(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void fence_operand(int& x) { asm volatile("" : "+r"(x)::"memory"); }
DEVICE void fence_operand(u32& x) { asm volatile("" : "+r"(x)::"memory"); }

// wgmma lists every accumulator register, and asm takes only literal text. AD_SUMS_n(NAMES) spells the list
// for n columns, and AD_SUMS_n(OPERANDS) its asm operands. AD_WGMMA takes the numbers of the later operands.
// clang-format off
#define AD_NAMES(n, a, b, c, d, e, f, g, h) "%" #a ",%" #b ",%" #c ",%" #d ",%" #e ",%" #f ",%" #g ",%" #h
#define AD_AND_NAMES ","
#define AD_OPERANDS(n, ...) "+f"(sum[n][0]), "+f"(sum[n][1]), "+f"(sum[n][2]), "+f"(sum[n][3]), \
  "+f"(sum[n + 1][0]), "+f"(sum[n + 1][1]), "+f"(sum[n + 1][2]), "+f"(sum[n + 1][3])
#define AD_AND_OPERANDS ,
#define AD_INTS(n, ...) "+r"(sum[n][0]), "+r"(sum[n][1]), "+r"(sum[n][2]), "+r"(sum[n][3]), \
  "+r"(sum[n + 1][0]), "+r"(sum[n + 1][1]), "+r"(sum[n + 1][2]), "+r"(sum[n + 1][3])
#define AD_AND_INTS ,
#define AD_SUMS_16(F) AD_##F(0, 0, 1, 2, 3, 4, 5, 6, 7)
#define AD_SUMS_32(F) AD_SUMS_16(F) AD_AND_##F AD_##F(2, 8, 9, 10, 11, 12, 13, 14, 15)
#define AD_SUMS_48(F) AD_SUMS_32(F) AD_AND_##F AD_##F(4, 16, 17, 18, 19, 20, 21, 22, 23)
#define AD_SUMS_64(F) AD_SUMS_48(F) AD_AND_##F AD_##F(6, 24, 25, 26, 27, 28, 29, 30, 31)
#define AD_SUMS_80(F) AD_SUMS_64(F) AD_AND_##F AD_##F(8, 32, 33, 34, 35, 36, 37, 38, 39)
#define AD_SUMS_96(F) AD_SUMS_80(F) AD_AND_##F AD_##F(10, 40, 41, 42, 43, 44, 45, 46, 47)
#define AD_SUMS_112(F) AD_SUMS_96(F) AD_AND_##F AD_##F(12, 48, 49, 50, 51, 52, 53, 54, 55)
#define AD_SUMS_128(F) AD_SUMS_112(F) AD_AND_##F AD_##F(14, 56, 57, 58, 59, 60, 61, 62, 63)
#define AD_SUMS_144(F) AD_SUMS_128(F) AD_AND_##F AD_##F(16, 64, 65, 66, 67, 68, 69, 70, 71)
#define AD_SUMS_160(F) AD_SUMS_144(F) AD_AND_##F AD_##F(18, 72, 73, 74, 75, 76, 77, 78, 79)
#define AD_SUMS_176(F) AD_SUMS_160(F) AD_AND_##F AD_##F(20, 80, 81, 82, 83, 84, 85, 86, 87)
#define AD_SUMS_192(F) AD_SUMS_176(F) AD_AND_##F AD_##F(22, 88, 89, 90, 91, 92, 93, 94, 95)
#define AD_SUMS_208(F) AD_SUMS_192(F) AD_AND_##F AD_##F(24, 96, 97, 98, 99, 100, 101, 102, 103)
#define AD_SUMS_224(F) AD_SUMS_208(F) AD_AND_##F AD_##F(26, 104, 105, 106, 107, 108, 109, 110, 111)
#define AD_SUMS_240(F) AD_SUMS_224(F) AD_AND_##F AD_##F(28, 112, 113, 114, 115, 116, 117, 118, 119)
#define AD_SUMS_256(F) AD_SUMS_240(F) AD_AND_##F AD_##F(30, 120, 121, 122, 123, 124, 125, 126, 127)

#if DTYPE == 1
#define AD_TYPES "f32.f16.f16"
#else
#define AD_TYPES "f32.bf16.bf16"
#endif
#define AD_START(N, add) "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0; " \
  "wgmma.mma_async.sync.aligned.m64n" #N "k16." AD_TYPES " {" AD_SUMS_##N(NAMES) "}, "
#define AD_WGMMA(N, i0, i1, i2, i3, i4, i5, i6) \
  if constexpr (kBlocks * 8 == N && kSame<Left, u64>) \
    asm volatile(AD_START(N, i0) "%" #i3 ", %" #i1 ", add, 1, 1, %" #i4 ", %" #i2 "; }" : AD_SUMS_##N(OPERANDS) \
                 : "r"(int(add)), "l"(b), "n"(int(kRightByDepth)), "l"(a), "n"(int(kLeftByDepth))); \
  else if constexpr (kBlocks * 8 == N) \
    asm volatile(AD_START(N, i0) "{%" #i3 ", %" #i4 ", %" #i5 ", %" #i6 "}, %" #i1 ", add, 1, 1, %" #i2 "; }" \
                 : AD_SUMS_##N(OPERANDS) \
                 : "r"(int(add)), "l"(b), "n"(int(kRightByDepth)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));

// sum (64 x 8 kBlocks) = a (64 x 16) * b, plus the old sum if `add`. `b` is a shared-memory descriptor, and `a` is
// one too, or four registers. An operand is "by depth" if its rows in memory run along the summed axis.
template <bool kLeftByDepth, bool kRightByDepth, int kBlocks, class Left>
DEVICE void wgmma(float (&sum)[kBlocks][4], const Left& a, u64 b, bool add) {
  static_assert(kBlocks % 2 == 0 && kBlocks <= 32);
  AD_WGMMA(16, 8, 9, 10, 11, 12, 13, 14)
  AD_WGMMA(32, 16, 17, 18, 19, 20, 21, 22)
  AD_WGMMA(48, 24, 25, 26, 27, 28, 29, 30)
  AD_WGMMA(64, 32, 33, 34, 35, 36, 37, 38)
  AD_WGMMA(80, 40, 41, 42, 43, 44, 45, 46)
  AD_WGMMA(96, 48, 49, 50, 51, 52, 53, 54)
  AD_WGMMA(112, 56, 57, 58, 59, 60, 61, 62)
  AD_WGMMA(128, 64, 65, 66, 67, 68, 69, 70)
  AD_WGMMA(144, 72, 73, 74, 75, 76, 77, 78)
  AD_WGMMA(160, 80, 81, 82, 83, 84, 85, 86)
  AD_WGMMA(176, 88, 89, 90, 91, 92, 93, 94)
  AD_WGMMA(192, 96, 97, 98, 99, 100, 101, 102)
  AD_WGMMA(208, 104, 105, 106, 107, 108, 109, 110)
  AD_WGMMA(224, 112, 113, 114, 115, 116, 117, 118)
  AD_WGMMA(240, 120, 121, 122, 123, 124, 125, 126)
  AD_WGMMA(256, 128, 129, 130, 131, 132, 133, 134)
}

#define AD_START_BYTES(N, TYPES, add) "{ .reg .pred add; setp.ne.b32 add, %" #add ", 0; " \
  "wgmma.mma_async.sync.aligned.m64n" #N "k32." TYPES " {" AD_SUMS_##N(NAMES) "}, "
#define AD_BYTES(N, TYPES, SUMS, SIGNS, i0, i1, i2, i3, i4, i5) \
  if constexpr (kSame<Left, u64>) \
    asm volatile(AD_START_BYTES(N, TYPES, i0) "%" #i2 ", %" #i1 ", add" SIGNS "; }" \
                 : AD_SUMS_##N(SUMS) : "r"(int(add)), "l"(b), "l"(a)); \
  else \
    asm volatile(AD_START_BYTES(N, TYPES, i0) "{%" #i2 ", %" #i3 ", %" #i4 ", %" #i5 "}, %" #i1 ", add" SIGNS "; }" \
                 : AD_SUMS_##N(SUMS) : "r"(int(add)), "l"(b), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
#define AD_WGMMA_BYTES(N, ...) \
  if constexpr (kBlocks * 8 == N && kSame<Sum, int>) { AD_BYTES(N, "s32.s8.s8", INTS, "", __VA_ARGS__) } \
  else if constexpr (kBlocks * 8 == N) { AD_BYTES(N, "f32.e4m3.e4m3", OPERANDS, ", 1, 1", __VA_ARGS__) }

// The same with K = 32: on int8 if the sums are ints, and otherwise on float8. Both operands are K-major.
template <class Sum, int kBlocks, class Left>
DEVICE void wgmma_bytes(Sum (&sum)[kBlocks][4], const Left& a, u64 b, bool add) {
  static_assert(kBlocks == 8 || kBlocks == 12 || kBlocks == 16);
  AD_WGMMA_BYTES(64, 32, 33, 34, 35, 36, 37)
  AD_WGMMA_BYTES(96, 48, 49, 50, 51, 52, 53)
  AD_WGMMA_BYTES(128, 64, 65, 66, 67, 68, 69)
}
// clang-format on

}  // namespace ad
