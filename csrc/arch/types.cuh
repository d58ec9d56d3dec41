// Scalar types. Kernels include no toolkit header, since not every build of torch ships them.
#pragma once

#define DEVICE __device__ __forceinline__

namespace ad {

using i8 = signed char;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};
struct Float8 {  // e4m3
  u8 bits;
};

// The 16 bytes that one thread moves in one instruction.
struct alignas(16) Chunk {
  u32 word[4];
};
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Vector {
  T at[kCount];
};

// The codes by which the host names a dtype, in macros and in arguments.
enum DType { kAbsent, kFloat16, kBFloat16, kFloat32, kFloat64, kInt8, kFloat8, kInt32, kInt64 };

template <bool kFirst, class First, class Second>
struct Choose {
  using Type = First;
};
template <class First, class Second>
struct Choose<false, First, Second> {
  using Type = Second;
};
template <bool kFirst, class First, class Second>
using Either = typename Choose<kFirst, First, Second>::Type;

template <int kCode>
using TypeOf = Either<kCode == kFloat16, Half,
                      Either<kCode == kBFloat16, BFloat16,
                             Either<kCode == kInt8, i8, Either<kCode == kFloat8, Float8, float>>>>;

#ifdef DTYPE
using Element = TypeOf<DTYPE>;  // Of the products' operands.
#endif

template <int kGiven>
struct Constant {
  static constexpr int kValue = kGiven;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
T by_value(const T&);  // For decltype, to drop const and references.

constexpr int kWarpSize = 32;
constexpr u32 kAllLanes = 0xffffffffu;
constexpr float kLog2E = 1.4426950408889634f;
constexpr float kLn2 = 0.6931471805599453f;

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }
DEVICE int lane_index() { return threadIdx.x % kWarpSize; }
// The shuffle tells the compiler that the value is the same across the warp.
DEVICE int warp_index() { return __shfl_sync(kAllLanes, int(threadIdx.x / kWarpSize), 0); }

template <class T>
DEVICE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}
template <class T>
DEVICE constexpr T greater(T a, T b) {
  return a > b ? a : b;
}
template <class T>
DEVICE constexpr T clamp(T value, T low, T high) {
  return lesser(greater(value, low), high);
}
DEVICE constexpr int ceil_div(int value, int divisor) { return (value + divisor - 1) / divisor; }
DEVICE constexpr int round_up(int value, int multiple) { return ceil_div(value, multiple) * multiple; }

struct Span {
  int begin, end;

  DEVICE bool empty() const { return end <= begin; }
  DEVICE int size() const { return greater(end - begin, 0); }
  DEVICE bool contains(int index) const { return index >= begin && index < end; }
  DEVICE Span within(Span other) const { return {greater(begin, other.begin), lesser(end, other.end)}; }
  // The tiles of kSize that it touches.
  template <int kSize>
  DEVICE Span tiles() const {
    return empty() ? Span{0, 0} : Span{int(u32(begin) / kSize), int(u32(end + kSize - 1) / kSize)};
  }
};

// The rows of a matrix in global memory.
template <class T>
struct Rows {
  T* first;
  i64 stride;

  DEVICE T* operator[](int row) const { return first + row * stride; }
  DEVICE Rows from_column(int column) const { return {first + column, stride}; }
};

}  // namespace ad
