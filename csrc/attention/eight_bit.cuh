// 8-bit products, after SageAttention2 (Zhang et al., 2024): int8 for Q and K, and float8 for P and V.
//
// survey.cu and quantize.cu leave each tile of K, and of V transposed, as the very bytes that shared memory
// is to hold. The forward kernels round their own queries and weights. Operands are handled as half-precision
// ones of half the width, whose bytes lie just as 8-bit products want them.
#pragma once

#include "arch/mma.cuh"
#include "attention/schedule.cuh"
#include "attention/softmax.cuh"

namespace ad {

// For one key head of one sequence.
struct ChannelTerms {
  float mean[kHeadDim];  // Of the keys. They are stored without it.
  // Keys are divided by it and queries multiplied, so that neither has a channel far above the rest.
  float balance[kHeadDim];
  // Values are stored without their mean too, which keeps a tensor core's short sums of them small.
  float value_mean[kValueDim];
  float value_unit[kValueDim];
};

struct alignas(8) KeyScale {
  float unit;
  float length;  // The longest key's, in units.
};

struct alignas(16) TileScales {
  KeyScale keys[4];  // For the keys that each lane of a quad holds.
  float values;
};

DEVICE ChannelTerms& channel_terms(const EightBit& e, const Params& p, const Sequence& sequence,
                                   int kv_head) {
  return static_cast<ChannelTerms*>(e.channels)[sequence.batch * p.problem.kv_heads + kv_head];
}

// The number of a sequence's first tile, among the images and the scales.
template <int kTileKeys>
DEVICE u32 first_image(const EightBit& e, const Params& p, const Sequence& sequence, int kv_head) {
  if (p.in.cu_seqlens_k)
    return kv_head * e.tiles + first_varlen_tile<kTileKeys>(sequence.k_first, sequence.index);
  return (sequence.batch * p.problem.kv_heads + kv_head) * e.tiles;
}

DEVICE TileScales& tile_scales(const EightBit& e, u32 image) {
  return static_cast<TileScales*>(e.scales)[image];
}

// A lane holds columns 2t, 2t + 1, 2t + 8 and 2t + 9 of every 16, where an 8-bit operand has 4t to 4t + 3. A
// sum's order is free, so the stored operand takes the lanes' order, and nothing is shuffled.
DEVICE constexpr int column_of_byte(int byte) { return byte / 4 * 2 + byte % 4 / 2 * 8 + byte % 2; }

// The largest magnitude so far. A NaN or an infinity stays, and makes NaN of all that shares its scale.
struct Peak {
  u32 bits = __float_as_uint(0x1p-100f);  // Its inverse is finite.

  DEVICE void add(float x) { bits = greater(bits, magnitude_bits(x)); }
  template <u32 kLanes>
  DEVICE void join_lanes() {
    bits = reduce_lanes<kLanes>(bits, greater<u32>);
  }
  template <class T>
  DEVICE float scale() const {
    return __uint_as_float(bits) * (1 / kLargest<T>);
  }
};

// Rounds four numbers that lie within a T's range.
template <class T>
DEVICE u32 pack_bytes(float a, float b, float c, float d) {
  if constexpr (kSame<T, Float8>) {
    return pack_float8(a, b, c, d);
  } else {
    // Beside this, a float's last bit counts one.
    const auto whole = [](float x) { return __float_as_uint(x + 0x1.8p23f); };
    constexpr u32 kLowBytes = 0x0040, kLowHalves = 0x5410;
    return __byte_perm(__byte_perm(whole(a), whole(b), kLowBytes), __byte_perm(whole(c), whole(d), kLowBytes),
                       kLowHalves);
  }
}

// The most that rounding to whole numbers adds to a vector's length: half the root of its channels.
constexpr float kRoundingLength = 8;
static_assert(!kInt8Keys || kHeadDim <= 256);

// Scores that are still the sums of an int8 product. A row's are sum * slope + base, with a positive slope.
template <class Sums>
struct IntegerScores {
  Sums sums;
  float slope[Sums::kLaneRows], base[Sums::kLaneRows];
  float bound[Sums::kLaneRows];  // On the sums' magnitude, by Cauchy and Schwarz.
};

// A warp's queries, each with a scale of its own.
template <int kRows>
class Int8Queries {
 public:
  using Bytes = Fragments<kRows, kHeadDim / 2>;

  // `q` is a left operand in shared memory. It is read twice, which takes fewer registers than keeping it.
  template <class Operand>
  DEVICE Bytes quantize(const Operand& q, const ChannelTerms& terms) {
    Peak peak[kLaneRows];
    float on_mean[kLaneRows] = {}, squares[kLaneRows] = {}, inverse[kLaneRows];
    each_four<kStepsAtOnce>(q, [&](int r, int k, const Four& x) {
      const Four balance = of_lane(terms.balance, k), mean = of_lane(terms.mean, k);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        peak[r].add(x.at[i] * balance.at[i]);
        on_mean[r] = fmaf(x.at[i], mean.at[i], on_mean[r]);
      }
    });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      peak[r].template join_lanes<MmaLayout::kRowLanes>();
      scale_[r] = peak[r].template scale<i8>();
      inverse[r] = __fdividef(1, scale_[r]);
      on_mean_[r] = MmaLayout::row_sum(on_mean[r]);
    }
    Bytes bytes;
    each_four<kHeadDim / 16>(q, [&](int r, int k, const Four& x) {
      const Four balance = of_lane(terms.balance, k);
      const auto scaled = [&](int i) { return x.at[i] * balance.at[i] * inverse[r]; };
#pragma unroll
      for (int i = 0; i < 4; ++i) squares[r] = fmaf(scaled(i), scaled(i), squares[r]);
      bytes.block[r / 2][k / 2][k % 2 * 2 + r % 2] =
          pack_bytes<i8>(scaled(0), scaled(1), scaled(2), scaled(3));
    });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) length_[r] = sqrtf(MmaLayout::row_sum(squares[r])) + kRoundingLength;
    return bytes;
  }

  // Returns q.k. The mean's share goes back in, at no cost, so a softcap, sinks and the LSE need no cure.
  template <class Sums>
  DEVICE IntegerScores<Sums> dots(const Sums& sums, KeyScale keys) const {
    IntegerScores<Sums> result = {sums};
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      result.slope[r] = scale_[r] * keys.unit;
      result.bound[r] = length_[r] * keys.length;
      result.base[r] = on_mean_[r];
    }
    return result;
  }

 private:
  static constexpr int kLaneRows = kRows / 8;
  // Unrolled further, the first reading would keep all of the terms in registers for the second.
  static constexpr int kStepsAtOnce = 4;
  using Four = Vector<float, 4>;

  // This lane's among the k-th 16 channels.
  static DEVICE Four of_lane(const float* by_channel, int k) {
    const auto* pairs = reinterpret_cast<const Vector<float, 2>*>(by_channel + lane_column()) + k * 8;
    const Vector<float, 2> low = pairs[0], high = pairs[4];
    return {{low.at[0], low.at[1], high.at[0], high.at[1]}};
  }

  template <int kUnrolled, class Operand, class Visit>
  static DEVICE void each_four(const Operand& q, Visit visit) {
#pragma unroll kUnrolled
    for (int k = 0; k < kHeadDim / 16; ++k) {
#pragma unroll
      for (int m = 0; m < kRows / 16; ++m) {
        u32 block[4];
        q.load(block, m, k);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const auto value = [&](int i) { return from_bits<Element>(block[r + i / 2 * 2] >> i % 2 * 16); };
          visit(2 * m + r, k, Four{{value(0), value(1), value(2), value(3)}});
        }
      }
    }
  }

  float scale_[kLaneRows] = {}, on_mean_[kLaneRows] = {}, length_[kLaneRows] = {};
};

template <int kRows, int kKeys>
DEVICE Accumulator<kRows, kKeys> as_floats(const IntegerScores<Accumulator<kRows, kKeys, int>>& x) {
  Accumulator<kRows, kKeys> result;
  result.each([&](int r, int c) { result.at(r, c) = fmaf(float(x.sums.at(r, c)), x.slope[r], x.base[r]); });
  return result;
}
template <int kRows, int kKeys>
DEVICE Accumulator<kRows, kKeys> as_floats(const Accumulator<kRows, kKeys>& scores) {
  return scores;
}

// Whether a tile that hides nothing may have RoughWeights.
#ifdef ROUGH_WEIGHTS
constexpr bool kWeighsRoughly = !kHasSoftcap && !kScalesScores;
#else
constexpr bool kWeighsRoughly = false;
#endif

// The online softmax with no exponential (Schraudolph, 1999). A float's bits are nearly 2^23 times its log2,
// plus a constant, so one integer multiply-add takes a sum to a weight. That is within 4% of the true one,
// and float8's own rounding is within 6%.
template <class Sums>
class RoughWeights {
 public:
  using Scores = Accumulator<Sums::kRows, Sums::kColumns>;

  DEVICE RoughWeights(const IntegerScores<Sums>& x, OnlineSoftmax<Scores>& softmax)
      : x_(x), softmax_(softmax) {
    Sums::each([&](int r, int c) {
      if (c % 2 == 0)
        high_[r] = greatest(x.sums.at(r, c), x.sums.at(r, c + 1), c ? high_[r] : x.sums.at(r, c));
    });
    bool calm = !softmax.is_test_due();
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      top_[r] = fmaf(float(high_[r]), x.slope[r], x.base[r]);
      calm &= holds(r, high_[r] + x.bound[r]) & !softmax.row(r).must_move(top_[r], softmax.scale());
    }
    calm_ = __all_sync(kAllLanes, calm);
  }

  // As OnlineSoftmax::update(), which takes the tiles that the bits can't hold.
  template <class Packed, class Rescale>
  DEVICE void update(Packed& packed, Rescale rescale) const {
    if (calm_) {
      softmax_.skip_tile();
    } else {
      if (!fits()) {
        Scores scores = as_floats(x_);
        softmax_.update(scores, rescale);
        return packed.assign(scores);
      }
      softmax_.follow_maxima(top_, rescale);
    }
    packed.assign(weights());
  }

 private:
  static constexpr int kLaneRows = Sums::kLaneRows;
  static constexpr float kOctave = 1 << 23, kExponentBias = 127;
  static constexpr float kMeanExcess = 0.0575f;  // The log2 of how much too large the weights would be.
  // A lane's weights span so many octaves below its largest, which is raised to a number that float8 still
  // rounds to zero. So all are normal numbers.
  static constexpr float kMostOctaves = 90, kLowestTop = -32;
  static constexpr float kMostSpread = 1 << 19;  // The multiplier's rounding adds up over the sums' spread.

  DEVICE float octaves_of_step(int r) const { return x_.slope[r] * softmax_.scale(); }

  DEVICE bool holds(int r, float spread) const {
    return (spread < kMostSpread) & (spread * octaves_of_step(r) < kMostOctaves);
  }

  DEVICE bool fits() const {
    bool tame = softmax_.is_settled(), held = true;
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      tame &= !RowSoftmax{top_[r]}.is_huge(softmax_.scale());
      held &= holds(r, high_[r] + x_.bound[r]);
    }
    if (__all_sync(kAllLanes, tame && held)) return true;

    // The true spread may be much less than the bound.
    int low[kLaneRows] = {};
    Sums::each([&](int r, int c) {
      if (c % 2 == 0) low[r] = least(x_.sums.at(r, c), x_.sums.at(r, c + 1), c ? low[r] : high_[r]);
    });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) tame &= holds(r, high_[r] - low[r]);
    return __all_sync(kAllLanes, tame);
  }

  DEVICE Scores weights() const {
    const float scale = softmax_.scale();
    u32 step[kLaneRows], start[kLaneRows];
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) {
      const float top = fmaxf(fmaf(top_[r], scale, -softmax_.row(r).shift(scale)), kLowestTop);
      step[r] = __float2int_rn(octaves_of_step(r) * kOctave);
      start[r] =
          __float2int_rn(fmaf(top, kOctave, (kExponentBias - kMeanExcess) * kOctave)) - high_[r] * step[r];
    }
    Scores result;
    float sum[kLaneRows][2] = {};
    Sums::each([&](int r, int c) {
      result.at(r, c) = __uint_as_float(x_.sums.at(r, c) * step[r] + start[r]);
      sum[r][c % 2] = c < 2 ? result.at(r, c) : sum[r][c % 2] + result.at(r, c);
    });
#pragma unroll
    for (int r = 0; r < kLaneRows; ++r) softmax_.row(r).sum += sum[r][0] + sum[r][1];
    return result;
  }

  const IntegerScores<Sums>& x_;
  OnlineSoftmax<Scores>& softmax_;
  int high_[kLaneRows] = {};
  float top_[kLaneRows];
  bool calm_;  // The tile fits, and moves no reference.
};

// Calls await() once it has done what it can without writing to `packed`.
template <class Dots, class Softmax, class Packed, class Rescale, class Await>
DEVICE void weigh_roughly(const Dots& dots, Softmax& softmax, Packed& packed, Rescale rescale, Await await) {
  if constexpr (kWeighsRoughly) {
    const RoughWeights rough(dots, softmax);
    await();
    rough.update(packed, rescale);
  }
}

// A tile's weights as a left operand.
template <int kRows, int kKeys>
struct Float8Weights : Fragments<kRows, kKeys / 2> {
  DEVICE void assign(const Accumulator<kRows, kKeys>& w) {
    w.each([&](int r, int c) {
      if (c % 4) return;
      this->block[r / 2][c / 8][c / 4 % 2 * 2 + r % 2] =
          pack_bytes<Float8>(w.at(r, c), w.at(r, c + 1), w.at(r, c + 2), w.at(r, c + 3));
    });
  }
};

// Undoes what storing did to the values. `sums` are those of each row's weights.
template <class Output>
DEVICE void restore_values(Output& output, const ChannelTerms& terms,
                           const float (&sums)[Output::kLaneRows]) {
  const auto of_column = [](const float* by_channel, int c) {
    return Vector<float, 2>(reinterpret_cast<const Vector<float, 2>*>(by_channel + lane_column())[c / 2 * 4])
        .at[c % 2];
  };
  Output::each([&](int r, int c) {
    output.at(r, c) =
        fmaf(output.at(r, c), of_column(terms.value_unit, c), sums[r] * of_column(terms.value_mean, c));
  });
}

}  // namespace ad
