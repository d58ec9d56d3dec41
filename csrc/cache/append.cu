// Writes new keys and values into a cache, rotating or quantising them on the way. For a decoding step it
// also rotates or copies the queries and works out the new lengths, so that only attention's launch follows.
//
// Tiling: a warp takes one item, which is a token's head of k, v or q, or a row's length.
// Waits: none. Items are independent.
#include "arch/convert.cuh"
#include "arch/lanes.cuh"
#include "attention/abi.cuh"

namespace ad {

using Stored = TypeOf<KV_DTYPE>;
constexpr int kRun = RUN, kStride = kRun * kWarpSize;
constexpr i64 kNowhere = -1;

DEVICE i64 integer_at(const void* data, const TypedStrides& strides, i64 outer, i64 inner) {
  return load_integer(data, strides.dtype, outer * strides.outer + inner * strides.inner);
}

// Wild values are brought near enough that sums of them can't overflow.
DEVICE i64 tamed(i64 value) { return clamp<i64>(value, -(1ll << 40), 1ll << 40); }

DEVICE i64 given_length(const AppendArguments& args, int row) {
  return tamed(args.kv_lens ? integer_at(args.kv_lens, args.problem.kv_lens, 0, row) : args.length);
}

DEVICE i64 page_of(const AppendArguments& args, int row, int position) {
  const AppendProblem& s = args.problem;
  return args.block_table ? integer_at(args.block_table, s.block_table, row, position / s.page_size) : row;
}

struct Item {
  int batch, token, head;

  DEVICE Item(const AppendSide& side, u32 number)
      : batch(number / side.heads / side.tokens),
        token(number / side.heads % side.tokens),
        head(number % side.heads) {}

  DEVICE i64 offset(const Strides& strides) const {
    return batch * strides.batch + head * strides.head + token * strides.row;
  }
};

struct Place {
  int row;
  i64 position;
};

DEVICE Place place_of(const AppendArguments& args, const Item& item) {
  const AppendProblem& s = args.problem;
  if (!args.cu_seqlens) {
    const i64 length = given_length(args, item.batch);
    if (!args.lengths) return {item.batch, length - s.k.tokens + item.token};
    return {item.batch, length < 0 ? kNowhere : length + item.token};
  }
  const auto end_of = [&](int row) { return tamed(integer_at(args.cu_seqlens, s.cu_seqlens, 0, row + 1)); };
  int row = 0;
  for (int last = s.batch - 1; row < last;) {
    const int middle = row + (last - row) / 2;
    if (end_of(middle) > item.token) {
      last = middle;
    } else {
      row = middle + 1;
    }
  }
  const i64 from_end = item.token - end_of(row);
  return {row, from_end < 0 ? given_length(args, row) + from_end : kNowhere};
}

// One head of a new token, with its first `pairs` pairs of dims rotated.
struct Source {
  const AppendArguments& args;
  const Element* start;
  int position, pairs;

  DEVICE Vector<float, kRun> run(int first) const {
    const auto stored = *reinterpret_cast<const Vector<Element, kRun>*>(start + first);
    Vector<float, kRun> x;
#pragma unroll
    for (int i = 0; i < kRun; ++i) x.at[i] = rotated(to_float(stored.at[i]), first + i);
    return x;
  }

  DEVICE float rotated(float x, int dim) const {
    if (dim >= 2 * pairs) return x;
    const AppendProblem& s = args.problem;
    const bool second = s.interleaved ? dim % 2 : dim >= pairs;
    const int pair = s.interleaved ? dim / 2 : dim - second * pairs, distance = s.interleaved ? 1 : pairs;
    const auto table = [&](const void* data, const TypedStrides& strides) {
      return load_float(data, strides.dtype, position * strides.outer + pair * strides.inner);
    };
    const float partner = second ? to_float(start[dim - distance]) : -to_float(start[dim + distance]);
    return x * table(args.cos, s.cos) + partner * table(args.sin, s.sin);
  }
};

template <class T, class Convert>
DEVICE void store_head(T* target, const Source& source, int dim, Convert convert) {
  for (int first = lane_index() * kRun; first < dim; first += kStride) {
    const auto x = source.run(first);
    Vector<T, kRun> converted;
#pragma unroll
    for (int i = 0; i < kRun; ++i) converted.at[i] = convert(x.at[i]);
    *reinterpret_cast<Vector<T, kRun>*>(target + first) = converted;
  }
}

// As quantize_kv() finds it. It is not finite if the head holds NaN or infinity.
DEVICE float fitting_scale(const Source& source, int dim) {
  u32 largest = 0;
  for (int first = lane_index() * kRun; first < dim; first += kStride) {
    for (const float x : source.run(first).at) largest = greater(largest, magnitude_bits(x));
  }
  largest = reduce_lanes<kWarpSize - 1>(largest, [](u32 a, u32 b) { return greater(a, b); });
  return greater(0x1p-126f, __uint_as_float(largest) / kLargest<Stored>);
}

template <class T = Stored>
DEVICE void append(const AppendArguments& args, const AppendSide& side, u32 number, const void* from,
                   void* cache, void* scales, int pairs) {
  const AppendProblem& s = args.problem;
  const Item item(side, number);
  const Place place = place_of(args, item);
  if (place.position < 0 || place.position >= lesser(s.capacity, s.positions)) return;
  const int position = place.position;
  const i64 page = page_of(args, place.row, position);
  if (page < 0 || page >= s.pages) return;

  Item slot = item;
  slot.batch = page;
  slot.token = position % s.page_size;
  const Source source{args, static_cast<const Element*>(from) + item.offset(side.source), position, pairs};
  T* target = static_cast<T*>(cache) + slot.offset(side.target);
  if constexpr (sizeof(T) > 1) {
    store_head(target, source, side.dim, [](float x) { return from_float<T>(x); });
  } else if (side.writes_scales) {
    const float scale = fitting_scale(source, side.dim);
    if (lane_index() == 0) {
      static_cast<float*>(scales)[slot.offset(side.scales)] = scale;
      // In a latent cache the values are columns of the keys, and have no items of their own.
      if (s.v.items == 0) static_cast<float*>(args.v_scale)[slot.offset(s.v.scales)] = scale;
    }
    // The scale keeps what is not finite.
    store_head(target, source, side.dim,
               [&](float x) { return quantize<T>(x / scale != x / scale ? 0 : x / scale); });
  } else {
    const float scale = load_float(scales, side.scale_dtype, slot.offset(side.scales));
    store_head(target, source, side.dim, [&](float x) { return quantize<T>(x / scale); });
  }
}

DEVICE void rotate_query(const AppendArguments& args, u32 number) {
  const AppendProblem& s = args.problem;
  const Item item(s.q, number);
  const i64 length = given_length(args, item.batch);
  const i64 position = length + (s.queries_advance ? item.token : 0);
  // NaN queries show that a row's new tokens were lost, or that the rotary tables lack a position.
  const bool fits = length >= 0 && length + s.k.tokens <= lesser(s.capacity, s.positions) &&
                    (s.pairs == 0 || position < s.positions);
  const Source source{args, static_cast<const Element*>(args.q) + item.offset(s.q.source),
                      int(clamp<i64>(position, 0, s.positions - 1)), s.pairs};
  store_head(static_cast<Element*>(args.rotated_q) + item.offset(s.q.target), source, s.q.dim,
             [&](float x) { return from_float<Element>(fits ? x : __uint_as_float(0x7fc00000)); });
}

// Returns the first number under `count` that passes the test, or else `count`.
template <class Test>
DEVICE int find_first(int count, Test test) {
  for (int first = 0; first < count; first += kWarpSize) {
    const int own = first + lane_index();
    if (const u32 found = __ballot_sync(kAllLanes, own < count && test(own))) return first + __ffs(found) - 1;
  }
  return count;
}

DEVICE void advance_length(const AppendArguments& args, int row) {
  const AppendProblem& s = args.problem;
  const int slots = s.capacity / s.page_size;
  const bool is_padding =
      find_first(slots, [&](int n) { return page_of(args, row, n * s.page_size) >= 0; }) == slots;
  const i64 before = is_padding ? 0 : given_length(args, row);
  const int added = find_first(s.k.tokens, [&](int token) {
    return page_of(args, row, clamp<i64>(before + token, 0, s.capacity - 1)) < 0;
  });
  if (lane_index() != 0) return;
  args.lengths[row] = before + added;
  args.lengths[s.batch + row] = before + s.k.tokens - s.step_queries;
}

extern "C" __global__ void __launch_bounds__(THREADS) cache_append(const AppendArguments args) {
  const AppendProblem& s = args.problem;
  u32 number = blockIdx.x * (THREADS / kWarpSize) + warp_index();
  if (number < s.k.items) return append(args, s.k, number, args.k, args.k_cache, args.k_scale, s.pairs);
  number -= s.k.items;
  if (number < s.v.items) return append(args, s.v, number, args.v, args.v_cache, args.v_scale, 0);
  number -= s.v.items;
  if (number < s.q.items) return rotate_query(args, number);
  number -= s.q.items;
  if (args.lengths && number < s.batch) advance_length(args, number);
}

}  // namespace ad
