// The score-and-mask functor: all that a call does to one q.k before the softmax. Every kernel takes its
// scores, masks and their derivative from here, through ScoreTile or, when decoding, one by one.
#pragma once

#include "attention/block_mask.cuh"
#include "attention/functions.cuh"

namespace ad {

// A score's position: a lane's first query and key, plus constant offsets that become immediates.
struct ScoreIndex {
  int query, key;
  int query_step = 0, key_step = 0;

  DEVICE int own_query() const { return query + query_step; }
  DEVICE int own_key() const { return key + key_step; }
};

// Kernels leave scores unscaled where that saves a multiplication. A held score times this is the real one.
DEVICE float score_unit(const Problem& s) { return kScalesScores ? 1.0f : kHasSoftcap ? s.softcap : s.scale; }

// For one head of one sequence. score() has the built-in options and modify() the user's score_mod, and
// mask() has every kind of mask. The causal, window and padding bounds stay spans, in `sequence`, so that
// kernels can skip what lies outside.
template <bool kFast = sizeof(Element) == 2>
class ScoreMod {
 public:
  struct Result {
    float score;
    float derivative;  // The real score's derivative with respect to scale * q.k.
  };

  static constexpr bool kIsIdentity = !kHasMask && !kHasSoftcap && !kScalesScores;

  const Problem& problem;
  const Sequence& sequence;

  DEVICE ScoreMod(const Params& p, const Sequence& of_sequence, int head)
      : problem(p.problem),
        sequence(of_sequence),
        mask_(plane<u8>(p.in.mask, problem.mask, head)),
        bias_(plane<BiasElement>(p.in.bias, problem.bias, head)),
        blocks_(p, sequence, head),
        functions_(p, sequence, head) {
    if constexpr (kHasAlibi) {
      const TypedStrides& layout = problem.alibi_slopes;
      slope_ =
          load_float(p.in.alibi_slopes, layout.dtype, sequence.batch * layout.outer + head * layout.inner);
    }
  }

  // This is separate from score(), so that a tile can load the bias early, and in pairs.
  template <int kKeys = 1>
  DEVICE u32 load_bias(ScoreIndex at) const {
    return kHasBias ? load<kBiasLayout, kKeys>(bias_, problem.bias, at) : 0;
  }

  // Softcap, scale, bias and ALiBi, in that order.
  DEVICE Result score(float dot, u32 bias_bits, ScoreIndex at) const {
    Result x = {dot, 1};
    if constexpr (kHasSoftcap) {
      const float ratio = dot * problem.scale_over_softcap;
      x.score = kFast ? fast_tanh(ratio) : tanhf(ratio);
      x.derivative = fmaf(-x.score, x.score, 1);
    }
    if constexpr (kScalesScores) {
      const float factor = kHasSoftcap ? problem.softcap : problem.scale;
      x.score =
          kHasBias ? fmaf(x.score, factor, from_bits<BiasElement>(bias_bits)) : __fmul_rn(x.score, factor);
    }
    if constexpr (kHasAlibi) {
      const float distance = float(at.query + sequence.offset - at.key) + sequence.offset_excess;
      x.score = fmaf(-slope_, fabsf(distance + float(at.query_step - at.key_step)), x.score);
    }
    return x;
  }

  DEVICE float modify(float score, ScoreIndex at, Hoisted hoisted = {}) const {
    return functions_.score_mod(score, at.own_query(), at.own_key(), hoisted);
  }

  DEVICE Hoisted hoist(ScoreIndex at) const {
    Hoisted recorded;
    functions_.score_mod(0, at.own_query(), at.own_key(), recorded);
    return recorded;
  }

  // Takes the gradient of modify()'s result back to its inputs.
  DEVICE PulledBack pull_back(float gradient, float score, ScoreIndex at) const {
    return functions_.pull_back(gradient, score, at.own_query(), at.own_key());
  }

  // It does not short-circuit, since branches would stop the compiler sharing work among a tile's scores.
  DEVICE bool mask(ScoreIndex at) const {
    bool visible = kMaskLayout == kNoKeys || u8(load<kMaskLayout, 1>(mask_, problem.mask, at));
    if constexpr (kBlockFit == kAnyBlocks) visible &= blocks_.shows(at.own_query(), at.own_key());
    if constexpr (kHasMaskMod) visible &= functions_.mask_mod(at.own_query(), at.own_key());
    return visible;
  }

  DEVICE u32 load_common_mask(ScoreIndex at, bool wanted) const {
    return load_or_zero<1>(mask_ + at.own_key(), wanted && at.own_key() < problem.k_rows);
  }

  // Applies everything to one score, which is -inf if a mask hides it or its key lies outside `seen`.
  DEVICE float operator()(float dot, u32 bias_bits, ScoreIndex at, Span seen) const {
    const float value = modify(score(dot, bias_bits, at).score, at);
    return mask(at) && seen.contains(at.own_key()) ? value : -infinity();
  }
  DEVICE float operator()(float dot, ScoreIndex at, Span seen) const {
    return (*this)(dot, load_bias(at), at, seen);
  }

 private:
  template <class T>
  DEVICE const T* plane(const void* data, const ScoreStrides& strides, int head) const {
    return static_cast<const T*>(data) + sequence.batch * strides.batch + head * strides.head;
  }

  // Reads past a plane's edges give the last row, or zero.
  template <int kLayout, int kKeys, class T>
  DEVICE u32 load(const T* first, const ScoreStrides& strides, ScoreIndex at) const {
    const i64 key_stride = kLayout == kStridedKeys ? strides.key : 1;
    const int query = lesser(at.own_query(), problem.q_rows - 1);
    const T* start = first + query * strides.query + at.key * key_stride;
    return load_or_zero<kKeys * sizeof(T)>(start + at.key_step * key_stride,
                                           at.key_step < problem.k_rows - at.key);
  }

  const u8* mask_;
  const BiasElement* bias_;
  const BlockMask blocks_;
  const Functions<kFast> functions_;
  float slope_ = 0;
};

DEVICE float load_sink(const Params& p, int head) {
  const TypedStrides& layout = p.problem.sinks;
  return p.in.sinks ? load_float(p.in.sinks, layout.dtype, head * layout.inner) : -infinity();
}

}  // namespace ad
