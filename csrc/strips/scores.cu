// Stores P = exp(K Q^T - LSE) and dS = P (V dO^T - delta) for one strip of keys; see strip.cuh.
//
// Tiling: several blocks share a tile of keys, and take its tiles of queries in rotation. Both products of a
// tile stream through the ring, and the next tile's first slabs load while this one's results are written.
// Waits: the block syncs once for each slab.
#include "strips/strip.cuh"

namespace ad {

using Product = BlockProduct<kTile, false, false>;
using Scores = Product::Sum;

constexpr int kKeySlabs = ceil_div(kHeadDim, kSlabDepth), kValueSlabs = ceil_div(kValueDim, kSlabDepth);
static_assert(kSlabsAhead < kKeySlabs + kValueSlabs);

DEVICE Product::Staging first_staging() { return {shared_base() + Product::kRingBytes}; }
DEVICE u32 terms_address() { return first_staging()[kWarps].base; }
static_assert(SHARED_BYTES >= Product::kRingBytes + kWarps * Product::Staging::kBytes + sizeof(RowTerms));

DEVICE Walk::Step skip(const Walk& walk, Walk::Step step, int steps) {
  for (; steps > 0 && walk.has(step); --steps) step = walk.after(step);
  return step;
}

// For each step, the slabs of K and Q, and then those of V and dO.
struct Loader {
  const Strip& strip;
  const Walk::KeyWork& work;
  const Walk& walk;
  Walk::Step step;
  const int kv_head = walk.kv_head(strip.p.problem);
  int slab = 0;
  SlabSource<Product::Left> keys, queries;

  DEVICE bool operator()(Product::Left left, Product::Right right) {
    if (!walk.has(step)) return false;
    const Params& p = strip.p;
    const Sequence& sequence = work.sequence;
    const auto begin = [&](Rows<const Element> rows, const void* data, const Strides& strides, int width) {
      keys = {rows, work.first, sequence.keys, width};
      queries = {sequence.q_rows<const Element>(data, strides, step.head),
                 step.tile * kTile,
                 {0, sequence.q_len},
                 width};
    };
    if (slab == 0) begin(KeySource{p, sequence, kv_head}.rows, p.in.q, p.problem.q, kHeadDim);
    if (slab == kKeySlabs)
      begin(ValueSource{p, sequence, kv_head}.rows, strip.g.d_out, strip.g.d_out_strides, kValueDim);
    keys.load(left);
    queries.load(right);
    keys.move_across();
    queries.move_across();
    // This slab is the first to be requested once every warp is done with the last step's terms.
    if (slab == kSlabsAhead)
      load_row_terms(terms_address(), strip.args.backward, sequence, step.head, step.tile);
    if (++slab == kKeySlabs + kValueSlabs) {
      slab = 0;
      step = skip(walk, step, strip.args.blocks_per_tile);
    }
    return true;
  }
};

DEVICE void store(const Scores& scores, Element* tile, const Product& product) {
  store_rows(scores, first_staging()[warp_index()].base, {tile + product.row * kTile + product.column, kTile},
             Scores::kRows, Scores::kColumns);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1) strips_scores(const StripArguments args) {
  pdl_wait();
  const Strip strip{args};
  const Walk::KeyWork work = strip.key_work(blockIdx.x / args.blocks_per_tile);
  if (work.rows() <= 0) return;
  const Walk walk(args.backward, work);
  Walk::Step step = skip(walk, walk.first(), blockIdx.x % args.blocks_per_tile);
  Loader loader{strip, work, walk, step};
  Product product;
  product.start(loader);

  for (; walk.has(step); step = skip(walk, step, args.blocks_per_tile)) {
    const bool mixed = walk.is_mixed(step);
    const ScoreMod<> mod(strip.p, work.sequence, step.head);
    ScoreGradient<Scores, true> gradient{{mod, step.tile * kTile + product.column, work.first + product.row},
                                         shared_at<RowTerms>(terms_address()),
                                         product.column};
    gradient.tile.prefetch_mask(mixed);
    Scores scores = product.sum(loader, kKeySlabs), d_scores = product.sum(loader, kValueSlabs);
    gradient.recompute(scores, mixed);
    gradient.differentiate(scores, d_scores, Dropout(strip.p, work.sequence, step.head), strip.g.d_captured);

    if (!strip.has_room(work)) {
      Scores::each([&](int r, int c) { scores.at(r, c) = d_scores.at(r, c) = not_a_number(); });
    }
    Weights& weights = strip.weights(work, step);
    store(scores, weights.probabilities, product);
    store(d_scores, weights.d_scores, product);
  }
}

}  // namespace ad
