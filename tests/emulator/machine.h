// Runs a CUDA kernel on the CPU, one block at a time, with a fiber for each thread.
//
// A fiber runs until it must wait for others, so a missing barrier usually gives a wrong result. Shared
// memory starts as NaN. Asynchronous work ends as late as the program allows: cp.async and wgmma when their
// thread waits for them, and the TMA's copies only when no thread can go on without one.
#pragma once

#include "libc.h"

#define __device__
#define __global__
#define __forceinline__ inline
#define __noinline__
#define __grid_constant__
#define __launch_bounds__(...)

namespace machine {

constexpr int kMaxThreads = 1024, kStackBytes = 256 * 1024;

struct Index {
  unsigned x;
};
struct Barrier {
  int arrived, generation, votes, result;
  bool served;  // A thread has done some work for all that last met here.
};
struct Copy {
  unsigned destination, bytes, group;
  unsigned char data[16];
};
struct Thread {
  void* stack_pointer;
  bool done;
  unsigned exchanges;
  unsigned committed, copies, products;
  Copy pending[256];
};
// What each lane shows the others. Exchanges alternate between two of these, so one barrier each is enough.
using Exchange = uint64_t[32][4];

static Thread threads[THREADS];
static Barrier block_barriers[16], warp_barriers[kMaxThreads / 32];
static Exchange exchanges[kMaxThreads / 32][2];
alignas(1024) static unsigned char shared[SHARED_BYTES + 1];
static bool in_flight[SHARED_BYTES / 16 + 1];  // Which 16 bytes the TMA is yet to write.
static int bulk_copy_count;
static void* scheduler_stack;
static int alive;
static bool progressed;
static const char* failure;

}  // namespace machine

static machine::Index threadIdx, blockIdx, gridDim;
constexpr machine::Index blockDim = {THREADS};

extern "C" void switch_stacks(void** save, void* resume);
asm(R"(
.text
.type switch_stacks, @function
switch_stacks:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace machine {

static Thread& self() { return threads[threadIdx.x]; }
static void yield() { switch_stacks(&self().stack_pointer, scheduler_stack); }

static void require(bool condition, const char* what) {
  if (condition) return;
  failure = what;
  yield();
}

static unsigned char* shared_bytes(unsigned address, unsigned size, unsigned alignment) {
  require(address + uint64_t(size) <= SHARED_BYTES, "shared memory accessed out of bounds");
  require(address % alignment == 0, "misaligned access to shared memory");
  require(!in_flight[address / 16], "shared memory accessed before the TMA's copy has landed");
  return shared + address;
}

static void release_if_complete(Barrier& barrier, int expected) {
  if (barrier.arrived < expected) return;
  barrier = {0, barrier.generation + 1, 0, barrier.votes};
}

static void arrive(Barrier& barrier, int expected, int vote = 0) {
  progressed = true;
  ++barrier.arrived;
  barrier.votes += vote;
  release_if_complete(barrier, expected);
}

__attribute__((noinline)) static int meet(Barrier& barrier, int expected, int vote = 0) {
  const int generation = barrier.generation;
  arrive(barrier, expected, vote);
  while (barrier.generation == generation) yield();
  return barrier.result;
}

// Shows up to 32 bytes to the warp, and returns what every lane showed.
__attribute__((noinline)) static const Exchange& exchange(const void* data, int bytes) {
  Exchange& slots = exchanges[threadIdx.x / 32][self().exchanges++ % 2];
  uint64_t* own = slots[threadIdx.x % 32];
  // With a constant size, a copy is no call.
  bytes == 32 ? memcpy(own, data, 32) : bytes == 16 ? memcpy(own, data, 16) : memcpy(own, data, bytes);
  meet(warp_barriers[threadIdx.x / 32], 32);
  return slots;
}

// True in the first lane to ask after an exchange. It can then compute what all of them need, once.
static bool is_first_to_ask() {
  bool& served = warp_barriers[threadIdx.x / 32].served;
  return !served && (served = true);
}

static void (*body)();
static bool (*on_stall)();  // Returns whether it let a thread go on.

static void start_thread() {
  body();
  self().done = progressed = true;
  if (--alive > 0 && block_barriers[0].arrived > 0) release_if_complete(block_barriers[0], alive);
  yield();
}

static void run_block() {
  static char* stacks = static_cast<char*>(aligned_alloc(64, size_t(THREADS) * kStackBytes));
  memset(shared, 0xff, sizeof shared);
  memset(in_flight, 0, sizeof in_flight);
  memset(block_barriers, 0, sizeof block_barriers);
  memset(warp_barriers, 0, sizeof warp_barriers);
  alive = THREADS;
  bulk_copy_count = 0;
  for (int i = 0; i < THREADS; ++i) {
    // The odd step keeps the fibers' stacks out of each other's cache sets.
    void** top = reinterpret_cast<void**>(stacks + size_t(i + 1) * kStackBytes - i % 64 * 576);
    top[-2] = reinterpret_cast<void*>(start_thread);
    Thread& thread = threads[i];
    thread.stack_pointer = top - 8;
    thread.done = false;
    thread.exchanges = thread.committed = thread.copies = thread.products = 0;
  }
  // Each warp goes as far as it can before the next starts, in an order that alternates between blocks.
  while (alive > 0 && !failure) {
    bool any = false;
    for (int turn = 0; turn < THREADS / 32; ++turn) {
      const int warp = blockIdx.x % 2 ? THREADS / 32 - 1 - turn : turn;
      do {
        progressed = false;
        for (int lane = 0; lane < 32 && !failure; ++lane) {
          threadIdx.x = warp * 32 + lane;
          if (!self().done) switch_stacks(&scheduler_stack, self().stack_pointer);
        }
        any |= progressed;
      } while (progressed && !failure);
    }
    if (!any && !failure && !(on_stall && on_stall())) failure = "deadlock";
  }
  if (!failure && bulk_copy_count > 0) failure = "a block ended before its copies landed";
}

template <class Arguments>
static const char* launch(void (*kernel)(Arguments), unsigned blocks, const char* bytes, size_t size) {
  static Arguments arguments;
  static void (*entry)(Arguments);
  if (size != sizeof arguments) return "the packed arguments differ in size from the kernel's struct";
  memcpy(&arguments, bytes, size);
  entry = kernel;
  body = [] { entry(arguments); };
  failure = blocks ? nullptr : "empty grid";
  gridDim.x = blocks;
  for (blockIdx.x = 0; blockIdx.x < blocks && !failure; ++blockIdx.x) run_block();
  return failure;
}

template <class To, class From>
static To bit_cast(const From& from) {
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

}  // namespace machine

// CUDA's built-in functions.
static int __syncthreads_or(int vote) {
  return machine::meet(machine::block_barriers[0], machine::alive, !!vote) > 0;
}
static void __syncthreads() { __syncthreads_or(0); }
static void __syncwarp() { machine::meet(machine::warp_barriers[threadIdx.x / 32], 32); }
static void __threadfence() {}

template <class T>
static T __shfl_sync(unsigned, T value, int lane) {
  return machine::bit_cast<T>(machine::exchange(&value, sizeof value)[lane % 32]);
}
template <class T>
static T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance);
}
template <class T>
static T __shfl_up_sync(unsigned mask, T value, int distance) {
  const int lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}
static unsigned __ballot_sync(unsigned, bool vote) {
  const uint64_t mine = vote;
  const machine::Exchange& votes = machine::exchange(&mine, sizeof mine);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned(votes[lane][0]) << lane;
  return bits;
}
static int __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
static int __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, !vote) == 0; }

static float __uint_as_float(unsigned bits) { return machine::bit_cast<float>(bits); }
static unsigned __float_as_uint(float value) { return machine::bit_cast<unsigned>(value); }
#define __log2f log2f
static float __fmul_rn(float a, float b) { return a * b; }
static int __float2int_rn(float x) {
  return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : x <= -0x1p31f ? -0x7fffffff - 1 : int(rintf(x));
}
static long long __float2ll_rz(float x) {
  return x != x ? INT64_MIN : x >= 0x1p63f ? INT64_MAX : x <= -0x1p63f ? INT64_MIN : (long long)x;
}
static float __fdividef(float a, float b) { return a / b; }
static unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return (uint64_t(high) << 32 | low) << (shift < 32 ? shift : 32) >> 32;
}
static int __ffs(unsigned bits) { return __builtin_ffs(bits); }
static int __popc(unsigned bits) { return __builtin_popcount(bits); }
static int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
static unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}
template <class T>
static T atomicAdd(T* address, T value) {
  return (*address += value) - value;
}
static void atomicOr(unsigned* address, unsigned bits) { *address |= bits; }
template <class T>
static T atomicCAS(T* address, T expected, T value) {
  const T old = *address;
  if (old == expected) *address = value;
  return old;
}
