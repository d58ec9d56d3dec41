// Stands in for csrc/arch/ptx_wgmma.cuh. A product runs only when it is waited for, so a result that is
// read too early, or a buffer that is released too early, shows.
#pragma once

#include "arch/ptx_sm90.cuh"

namespace ad {

struct PendingProduct {
  float (*sum)[4];
  int blocks;
  u64 a, b;  // `a` is 0 if it came in registers.
  float a_rows[2][32];
  bool left_by_depth, right_by_depth, add;
  u32 group;
  const u32* a_registers;  // They must hold `a_words` until the product has ended.
  u32 a_words[4];
  bool is_early;
  void (*execute_bytes)(PendingProduct&);  // Null for half precision.
};
struct ProductQueue {
  PendingProduct products[64];
  u32 committed;
};
static ProductQueue product_queues[THREADS];

inline int first_own_row() { return threadIdx.x % 128 / 32 * 16 + lane_index() / 4; }
inline u32 start_of(u64 descriptor) { return (descriptor & 0x3fff) * 16; }

// What the TMA is yet to write reads as NaN. It is no failure, since a product that is wider than its tile
// reads on into the next buffer, and drops those columns.
template <class T>
__attribute__((always_inline)) inline T read_shared(u32 address) {
  if (address + sizeof(T) > SHARED_BYTES) machine::require(false, "shared memory accessed out of bounds");
  T value;
  memcpy(&value, machine::shared + address, sizeof value);
  if (machine::in_flight[address / 16]) memset(&value, 0xff, sizeof value);
  return value;
}

// Reads 16 steps along the summed axis, for one row or column of the result.
__attribute__((always_inline)) inline HalfRow read_operand(u64 descriptor, bool by_depth, int outer) {
  if (descriptor >> 62 != 1) machine::require(false, "only the 128-byte swizzle is emulated");
  const u32 start = start_of(descriptor), leading = (descriptor >> 16 & 0x3fff) * 16;
  const u32 stride = (descriptor >> 32 & 0x3fff) * 16;
  if (!by_depth) {
    const u32 row = start + outer / 8 * stride + outer % 8 * 128;
    const Chunk halves[] = {read_shared<Chunk>(swizzled(row)), read_shared<Chunk>(swizzled(row + 16))};
    return HalfRow::of<Element>(halves);
  }
  const u32 column = start + outer / 64 * leading + outer % 64 * 2;
  u16 halves[16];
  for (u32 k = 0; k < 16; ++k) halves[k] = read_shared<u16>(swizzled(column + k / 8 * stride + k % 8 * 128));
  return HalfRow::of<Element>(halves);
}

template <class T>
void read_bytes(float (&values)[32], u64 descriptor, int outer) {
  machine::require(descriptor >> 62 == 1, "only the 128-byte swizzle is emulated");
  const u32 start = start_of(descriptor) + outer / 8 * (descriptor >> 32 & 0x3fff) * 16 + outer % 8 * 128;
  for (int k = 0; k < 32; ++k) values[k] = byte_of<T>(shared_at<u8>(swizzled(start + k)), 0);
}

template <class T, class Sum>
void execute_bytes(PendingProduct& product) {
  machine::require(!product.is_early, "an operand is read before the TMA's copy has landed");
  for (int r = 0; r < 2 && product.a; ++r)
    read_bytes<T>(product.a_rows[r], product.a, first_own_row() + 8 * r);
  for (int c = 0; c < 2 * product.blocks; ++c) {
    float column[32];
    read_bytes<T>(column, product.b, c / 2 * 8 + lane_index() % 4 * 2 + c % 2);
    for (int r = 0; r < 2; ++r) {
      Sum& sum = reinterpret_cast<Sum&>(product.sum[c / 2][2 * r + c % 2]);
      sum = add_products<Sum>(product.add ? sum : 0, product.a_rows[r], column);
    }
  }
}

__attribute__((noinline)) inline void execute(PendingProduct& product) {
  machine::require(product.a || !memcmp(product.a_registers, product.a_words, sizeof product.a_words),
                   "an operand's registers changed while wgmma may read them");
  if (product.execute_bytes) return product.execute_bytes(product);
  HalfRow rows[2];
  for (int r = 0; r < 2; ++r) {
    memcpy(&rows[r], product.a_rows[r], sizeof rows[r]);
    if (product.a) rows[r] = read_operand(product.a, product.left_by_depth, first_own_row() + 8 * r);
  }
  const int first_column = lane_index() % 4 * 2;
  for (int c = 0; c < 2 * product.blocks; ++c) {
    const HalfRow column = read_operand(product.b, product.right_by_depth, c / 2 * 8 + first_column + c % 2);
    for (int r = 0; r < 2; ++r) {
      const float total = product.is_early ? NAN : rows[r].dot(column);
      float& sum = product.sum[c / 2][2 * r + c % 2];
      sum = product.add ? sum + total : total;
    }
  }
}

inline void wgmma_fence() {}
inline void wgmma_commit() { ++product_queues[threadIdx.x].committed; }

template <int kPending>
__attribute__((noinline)) void wgmma_wait() {
  ProductQueue& queue = product_queues[threadIdx.x];
  u32 kept = 0;
  for (u32 i = 0; i < machine::self().products; ++i) {
    if (queue.products[i].group + kPending < queue.committed) {
      execute(queue.products[i]);
    } else {
      queue.products[kept++] = queue.products[i];
    }
  }
  machine::self().products = kept;
}

inline void fence_operand(float&) {}
inline void fence_operand(int&) {}
inline void fence_operand(u32&) {}

inline PendingProduct& enqueue(void* sum, int blocks, u64 b, bool add) {
  ProductQueue& queue = product_queues[threadIdx.x];
  machine::require(machine::self().products < 64, "too many products in flight");
  PendingProduct& product = queue.products[machine::self().products++];
  product = {static_cast<float (*)[4]>(sum), blocks, 0, b, {}, false, false, add, queue.committed};
  // The product may also read at once, so its operands must have landed by now.
  product.is_early = machine::in_flight[start_of(b) / 16];
  return product;
}

template <class Sum, int kBlocks, class Left>
__attribute__((noinline)) void wgmma_bytes(Sum (&sum)[kBlocks][4], const Left& a, u64 b, bool add) {
  using T = Either<kSame<Sum, int>, i8, Float8>;
  PendingProduct& product = enqueue(sum, kBlocks, b, add);
  product.execute_bytes = execute_bytes<T, Sum>;
  if constexpr (kSame<Left, u64>) {
    product.a = a;
  } else {
    product.a_registers = a;
    memcpy(product.a_words, a, sizeof a);
    const machine::Exchange& lanes = machine::exchange(a, sizeof a);
    for (int r = 0; r < 2; ++r) read_byte_row<T>(product.a_rows[r], lanes, r);
  }
}

template <bool kLeftByDepth, bool kRightByDepth, int kBlocks, class Left>
__attribute__((noinline)) void wgmma(float (&sum)[kBlocks][4], const Left& a, u64 b, bool add) {
  PendingProduct& product = enqueue(sum, kBlocks, b, add);
  product.left_by_depth = kLeftByDepth;
  product.right_by_depth = kRightByDepth;
  if constexpr (kSame<Left, u64>) {
    product.is_early |= machine::in_flight[start_of(a) / 16];
    product.a = a;
  } else {
    product.a_registers = a;
    memcpy(product.a_words, a, sizeof a);
    const machine::Exchange& lanes = machine::exchange(a, sizeof a);
    for (int i = 0; i < 32; ++i) {
      const int r = i / 16, k = i % 16;
      const u32 pair = reinterpret_cast<const u32*>(lanes[lane_index() / 4 * 4 + k % 8 / 2])[r + k / 8 * 2];
      product.a_rows[r][k] = half_of<Element>(pair, k % 2);
    }
  }
}

}  // namespace ad
