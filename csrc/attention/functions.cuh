// A user's score_mod and mask_mod, and the former's derivative, for one head of one sequence.
//
// The host writes their bodies as macros (backends/kernels/functions/). They are straight-line code with no
// side effects. So in an unrolled tile, the compiler computes what depends on the query or the key alone once
// for each of a lane's rows or columns.
#pragma once

#include "attention/operations.cuh"
#include "attention/sequence.cuh"

namespace ad {

// An int holds a position, unless q_offset is a tensor or lies beyond kFar.
#ifdef WIDE_POSITIONS
using Position = i64;
#else
using Position = int;
#endif

// Whether a load's indices depend on the query and on the key, as bits.
enum Varies { kByQuery = 1, kByKey = 2 };

// One for each load from a captured tensor that needs a gradient.
#ifdef TRAINED_LOADS
constexpr int kTrainedLoads = TRAINED_LOADS;
constexpr u64 kLoadsVary = LOADS_VARY;  // Two bits for each.
#else
constexpr int kTrainedLoads = 0;
constexpr u64 kLoadsVary = 0;
#endif

// What one score's gradient becomes on its way back through score_mod.
struct PulledBack {
  struct Term {
    u32 place;  // In Gradients::d_captured.
    float value;
  };

  float d_score;
  Term terms[greater(kTrainedLoads, 1)];
};

// Caches the values in score_mod that load from memory and depend on the query or the key alone. A kernel can
// call score_mod once before a tile's scores are ready, which records them and hides the loads' latency. With
// `recalls` set, later calls get the recorded values, and the compiler drops their loads.
struct Hoisted {
  static constexpr int kMost = 2;
  struct Axis {
    float value[kMost];
    int count = 0;
  };

  Axis by_query, by_key;
  bool recalls = false;

  DEVICE float operator()(Varies by, int slot, float value) {
    Axis& axis = by == kByQuery ? by_query : by_key;
    if (recalls) return axis.value[slot];
    axis.count = slot + 1;
    return axis.value[slot] = value;
  }
};

template <bool kFast>
class Functions {
 public:
  DEVICE Functions(const Params& p, const Sequence& sequence, int head)
      : in(p.in), axes_(p.problem.captured), b(sequence.batch), h(head), offset_(offset_of(p, sequence)) {}

  DEVICE float score_mod([[maybe_unused]] float score, int query, [[maybe_unused]] int j,
                         [[maybe_unused]] Hoisted& hoisted) const {
    [[maybe_unused]] const Position p = position(query);
#ifdef SCORE_MOD
    SCORE_MOD
#else
    return score;
#endif
  }

  DEVICE bool mask_mod(int query, [[maybe_unused]] int j) const {
    [[maybe_unused]] const Position p = position(query);
#ifdef MASK_MOD
    MASK_MOD
#else
    return true;
#endif
  }

  // `gradient` is that of score_mod's result.
  DEVICE PulledBack pull_back(float gradient, [[maybe_unused]] float score, int query,
                              [[maybe_unused]] int j) const {
    [[maybe_unused]] const Position p = position(query);
#ifdef PULL_BACK
    PULL_BACK
#else
    return {gradient};
#endif
  }

 private:
  // For values that may be approximate, since they feed no comparison or rounding.
  using Smooth = Either<kFast, ops::Fast, ops::Exact>;

  // Sequence::offset is clamped, and a function must see the true one.
  static DEVICE Position offset_of(const Params& p, const Sequence& sequence) {
    if constexpr (kSame<Position, int>) {
      return sequence.offset;
    } else {
      const TypedStrides& layout = p.problem.q_offset;
      return p.in.q_offset ? load_integer(p.in.q_offset, layout.dtype, sequence.batch * layout.inner)
                           : p.problem.fixed_offset;
    }
  }

  DEVICE Position position(int query) const { return ops::add<Position>(offset_, query); }

  // The axes of all captured tensors are numbered consecutively.
  DEVICE u32 size(int axis) const { return axes_.sizes[axis]; }
  DEVICE u32 stride(int axis) const { return axes_.strides[axis]; }

  // A negative index counts from the end. Whatever it is, the result lies on the axis.
  template <class T>
  DEVICE u32 inside(int axis, T index) const {
    const T last = size(axis) - 1;
    if constexpr (ops::kUnsigned<T>) {
      return lesser(index, last);
    } else {
      return clamp<T>(index < 0 ? index + last + 1 : index, 0, last);
    }
  }

  template <class T>
  static DEVICE auto load(const void* data, u32 place) {
    const T element = static_cast<const T*>(data)[place];
    if constexpr (kSame<T, Half> || kSame<T, BFloat16> || kSame<T, Float8>) {
      return to_float(element);
    } else {
      return element;
    }
  }

  const Inputs& in;
  const CapturedAxes& axes_;
  const int b, h;
  const Position offset_;
};

}  // namespace ad
