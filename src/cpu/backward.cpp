#include <algorithm>
#include <cmath>

#include "cpu/backend.hpp"
#include "cpu/backward_plan.hpp"
#include "cpu/bias_gradient.hpp"
#include "cpu/delta_correction.hpp"
#include "cpu/function/tensor_gradients.hpp"
#include "cpu/gradient_sums.hpp"
#include "cpu/key_list.hpp"
#include "cpu/operands.hpp"
#include "cpu/parallel.hpp"
#include "cpu/row_deltas.hpp"
#include "cpu/scoring.hpp"

namespace onchip::cpu {
namespace {

// Whether an LSE is so large that rounding has lost the logarithm of its row's sum.
bool is_huge(float lse) { return std::isfinite(lse) && std::abs(lse) >= 0x1p16F; }

// One thread's recomputation of probabilities, tile by tile, and the gradients that follow from them.
class BackwardWorker {
 public:
  BackwardWorker(const Backward& problem, const MaskBounds& bounds, const TileOps& ops, const View& deltas,
                 const View& error_bounds, int block_rows)
      : forward_(problem.forward),
        ops_(ops),
        deltas_(deltas),
        error_bounds_(error_bounds),
        accumulate_(problem.accumulate),
        block_rows_(block_rows),
        scoring_(forward_, bounds, ops),
        q_(ops, {forward_.q, forward_.head_dim}, block_rows, RowOperand::Use::kDotAndPanels),
        d_out_(ops, {problem.d_out, forward_.v_head_dim}, block_rows, RowOperand::Use::kDotAndPanels),
        k_(ops, {forward_.k, forward_.head_dim}),
        v_(ops, {forward_.v, forward_.v_head_dim}),
        d_q_(problem.d_q, forward_.head_dim),
        d_k_(problem.d_k, forward_.head_dim),
        d_v_(problem.d_v, forward_.v_head_dim),
        correction_(problem, ops, error_bounds),
        chosen_q_(ops, {forward_.q, forward_.head_dim}, kPanelRows, RowOperand::Use::kDotOnly),
        weighted_keys_(kPanelRows, forward_.head_dim),
        list_(forward_),
        listed_sums_(forward_.indices.present() ? kTileKeys : 0, max(forward_.head_dim, forward_.v_head_dim)) {}

  void run(const BackwardPlan::Task& task) {
    const Work& work = task.work;
    d_k_.start(task.key_gradients, work.keys.size());
    d_v_.start(task.key_gradients, work.keys.size());
    first_task_key_ = work.keys.begin;
    list_.for_each_part(work, [&](const Work& part) {
      for (int64_t first = 0; first < part.rows; first += block_rows_) {
        add_block(part.slice(first, block_rows_), task.query_gradients);
      }
    });
    const auto key_index = [&](int row) { return work.key_index(work.keys.begin + row); };
    d_k_.write(ops_, forward_.scale, accumulate_, key_index);
    d_v_.write(ops_, 1, accumulate_, key_index);
  }

  void run(const BiasRegion& region, BiasSums& sums) {
    sums.start(region);
    for (const Work& work : region.work(forward_)) {
      for (int64_t first = 0; first < work.rows; first += block_rows_) {
        for_each_tile(work.slice(first, block_rows_),
                      [&](int index, Range keys) { sums.add(panels_[index], differentiate(index, keys, nullptr)); });
      }
    }
    sums.write(ops_, accumulate_);
  }

  void run(const Work& block, TensorGradients::Adder& adder) {
    for_each_tile(block, [&](int index, Range keys) {
      float* inputs = derivatives_.data();  // which this pass has no other use for
      adder.add(panels_[index], inputs, differentiate(index, keys, nullptr, inputs));
    });
  }

 private:
  [[nodiscard]] bool corrects() const { return d_q_.wanted() && error_bounds_.present(); }

  void add_block(const Work& block, bool query_gradients) {
    d_q_.start(query_gradients, block.rows);
    if (corrects()) correction_.start(block.rows);
    for_each_tile(block, [&](int index, Range keys) { add_keys(block, index, keys); });
    for (int index = 0; corrects() && index < std::ssize(panels_); ++index) correct_d_q(index, block);
    d_q_.write(ops_, forward_.scale, accumulate_, [&](int row) { return block.query_index(row); });
  }

  template <typename Visit>
  void for_each_tile(const Work& block, Visit visit) {
    q_.load(block);
    d_out_.load(block);
    panels_.resize(ceil_div<int64_t>(block.rows, kPanelRows));
    terms_.assign(panels_.size(), {});
    for (int index = 0; index < std::ssize(panels_); ++index) {
      start_panel(index, block.slice(index * kPanelRows, kPanelRows));
    }
    const auto load = [&](Range tile) {
      k_.load(block, tile);
      v_.load(block, tile);
      if (corrects()) correction_.load_keys(tile, k_.from_key(tile.begin));
    };
    scoring_.for_each_tile(visible_keys(forward_, block), panels_, load, visit);
  }

  void start_panel(int index, const Work& rows) {
    Panel& panel = panels_[index];
    scoring_.describe(rows, panel);
    for (int row = 0; row < panel.rows; ++row) {
      const RowIndex row_index = panel.index[row];
      terms_[index].lse[row] = float_at(forward_.lse, row_index);
      terms_[index].delta[row] = float_at(deltas_, row_index);
      if (terms_[index].lse[row] != kMinusInfinity) continue;
      // Such a row sees no key. It may stand between rows that do, where a sum over rows cannot leave it out.
      panel.key_end[row] = panel.key_begin[row];
      panel.keys_of_all = {};
      std::fill_n(q_.panel(index).row(row), forward_.head_dim, 0.0F);
      std::fill_n(d_out_.panel(index).row(row), forward_.v_head_dim, 0.0F);
    }
    if (std::ranges::any_of(terms_[index].lse, is_huge)) restore_lse(index, rows);
  }

  // A step of the forward pass. Leaves exp(score - max) in the buffer of probabilities, and returns the factors that
  // bring earlier sums to the new max.
  PerRow<float> advance_softmax(const RowOperand& q, int index, const Panel& panel, Range keys,
                                RunningSoftmax& softmax) {
    const ScoreTile scores = {probabilities_.data(), keys};
    PerRow<float> rescale;
    q.dot(index, k_, forward_.scale, scores);
    scoring_.modify(panel, scores, derivatives_.data());
    scoring_.fill_hidden(panel, scores, kMinusInfinity);
    ops_.advance_softmax(panel, scores, softmax, rescale);
    return rescale;
  }

  // Huge scores, as from a bias of -3e38 on all keys of a row, swallow the logarithm in its LSE, and each of the equal
  // keys would get probability 1. So the row's softmax runs again.
  void restore_lse(int index, Work rows) {
    rows.keys = {0, rows.sequence.lengths.keys};
    Panel panel;
    scoring_.describe(rows, panel);
    RunningSoftmax softmax;
    softmax.reset();
    const auto advance = [&](int /*only_panel*/, Range keys) { advance_softmax(q_, index, panel, keys, softmax); };
    scoring_.for_each_tile(
        panel.keys_of_any, {&panel, 1}, [&](Range tile) { k_.load(rows, tile); }, advance);
    for (int row = 0; row < panel.rows; ++row) {
      const float lse = terms_[index].lse[row];
      const float log_sum = std::log(softmax.sum[row]);
      // An LSE that also covers a sink, or keys that this call lacks, stays as it is.
      if (is_huge(lse) && softmax.max[row] + log_sum == lse)
        terms_[index].lse_rest[row] = softmax.max[row] - lse + log_sum;
    }
  }

  // P K comes from a forward pass with K as its values, over those rows of a panel that need it.
  void correct_d_q(int index, const Work& block) {
    const Matrix d_q = d_q_.from_row(index * kPanelRows);
    const PerRow<float> factors = correction_.factors(index, panels_[index], terms_[index], d_q);
    Panel panel = panels_[index];
    PerRow<int> chosen;
    panel.rows = 0;
    for (int row = 0; row < panels_[index].rows; ++row) {
      if (factors[row] == 0) continue;
      panel.copy_row(row, panel.rows);
      chosen[panel.rows++] = row;
    }
    if (panel.rows == 0) return;
    chosen_q_.gather(q_.panel(index), std::span(chosen).first(panel.rows));
    RunningSoftmax softmax;
    softmax.reset();
    weighted_keys_.zero(panel.rows);
    const auto add = [&](int /*only_panel*/, Range keys) {
      const PerRow<float> rescale = advance_softmax(chosen_q_, 0, panel, keys, softmax);
      const ScoreTile weights = {probabilities_.data(), keys};
      if (scoring_.has_derivatives()) scale_visible(panel, derivatives_.data(), weights);
      scoring_.sum_over_keys(panel, weights, k_.from_key(keys.begin), forward_.head_dim, rescale,
                             weighted_keys_.from_row(0));
    };
    scoring_.for_each_tile(
        panel.keys_of_any, {&panel, 1}, [&](Range tile) { k_.load(block, tile); }, add);
    for (int row = 0; row < panel.rows; ++row) {
      add_row(weighted_keys_.row(row), factors[chosen[row]] / softmax.sum[row], forward_.head_dim,
              d_q.row(chosen[row]));
    }
  }

  // Leaves the probabilities in their buffer. Returns the gradients of the modified scores. The pointers are as for
  // Scoring::modify.
  ScoreTile differentiate(int index, Range keys, float* derivatives, float* function_inputs = nullptr) {
    const Panel& panel = panels_[index];
    const ScoreTile probabilities = {probabilities_.data(), keys};
    const ScoreTile gradients = {gradients_.data(), keys};
    q_.dot(index, k_, forward_.scale, probabilities);
    scoring_.modify(panel, probabilities, derivatives, function_inputs);
    d_out_.dot(index, v_, 1, gradients);
    scoring_.apply_dropout(panel, gradients);
    ops_.differentiate_softmax(panel, terms_[index], probabilities, gradients.data);
    scoring_.fill_hidden(panel, gradients, 0);
    return gradients;
  }

  void scale_visible(const Panel& panel, const float* factors, ScoreTile tile) const {
    ops_.scale_pairs(panel, factors, tile);
    scoring_.fill_hidden(panel, tile, 0);
  }

  // Adds weights^T by_row to the gradients of the tile's keys.
  void add_to_keys(const Work& block, const Panel& panel, ScoreTile weights, Matrix by_row, GradientSums& sums) {
    const Range keys = weights.keys;
    if (block.listed == nullptr) {
      return scoring_.sum_over_rows(panel, weights, by_row, sums.dim(), sums.from_row(keys.begin - first_task_key_));
    }
    listed_sums_.zero(keys.size());
    scoring_.sum_over_rows(panel, weights, by_row, sums.dim(), listed_sums_.from_row(0));
    for (int key = keys.begin; key < keys.end; ++key) {
      add_row(listed_sums_.row(key - keys.begin), 1, sums.dim(),
              sums.from_row(block.listed[key] - first_task_key_).data);
    }
  }

  void add_row(const float* from, float factor, int dim, float* to) const {
    ops_.store(from, factor, dim, {.data = to, .dtype = ONCHIP_FLOAT32, .dim_stride = 1}, true);
  }

  void add_keys(const Work& block, int index, Range keys) {
    const Panel& panel = panels_[index];
    const ScoreTile gradients = differentiate(index, keys, derivatives_.data());
    const ScoreTile probabilities = {probabilities_.data(), keys};
    if (d_v_.wanted() || corrects()) scoring_.fill_hidden(panel, probabilities, 0);
    if (corrects()) correction_.add(index, panel, probabilities, gradients);
    if (scoring_.has_derivatives()) scale_visible(panel, derivatives_.data(), gradients);
    if (d_v_.wanted()) {
      scoring_.apply_dropout(panel, probabilities);
      add_to_keys(block, panel, probabilities, d_out_.panel(index), d_v_);
    }
    if (d_k_.wanted()) add_to_keys(block, panel, gradients, q_.panel(index), d_k_);
    if (d_q_.wanted()) {
      scoring_.sum_over_keys(panel, gradients, k_.from_key(keys.begin), forward_.head_dim, kOnes<kPanelRows>,
                             d_q_.from_row(index * kPanelRows));
    }
  }

  const Attention& forward_;
  const TileOps& ops_;
  const View& deltas_;
  const View& error_bounds_;
  bool accumulate_;
  int block_rows_;
  Scoring scoring_;
  RowOperand q_, d_out_;
  KeyOperand k_, v_;
  GradientSums d_q_, d_k_, d_v_;
  DeltaCorrection correction_;
  RowOperand chosen_q_;
  MatrixBuffer weighted_keys_;
  KeyList list_;
  MatrixBuffer listed_sums_;
  int first_task_key_ = 0;
  Buffer probabilities_{kTileKeys * kPanelRows};
  Buffer gradients_{kTileKeys * kPanelRows};
  Buffer derivatives_{kTileKeys * kPanelRows};
  std::vector<Panel> panels_;
  std::vector<RowTerms> terms_;
};

void zero_padding(const Backward& problem, const TileOps& ops) {
  const Attention& forward = problem.forward;
  const auto zero = [&](const View& gradient, const View& cu_seqlens, int tokens, int heads, int dim) {
    if (!gradient.present()) return;
    for_each_padding_row(forward, cu_seqlens, tokens, heads,
                         [&](RowIndex index) { ops.store(kZeroRow.data(), 1, dim, rows_at(gradient, index), false); });
  };
  zero(problem.d_q, forward.cu_seqlens_q, forward.q_tokens, forward.heads, forward.head_dim);
  zero(problem.d_k, forward.cu_seqlens_k, forward.kv_tokens, forward.kv_heads, forward.head_dim);
  zero(problem.d_v, forward.cu_seqlens_k, forward.kv_tokens, forward.kv_heads, forward.v_head_dim);
}

}  // namespace

void backward(const Backward& problem, const TileOps& ops) {
  const int64_t batch_stride = int64_t{problem.forward.q_tokens} * problem.forward.heads;
  const int64_t rows = problem.forward.tensor_batch() * batch_stride;
  const bool corrects = problem.d_q.present() && problem.forward.out.dtype != ONCHIP_FLOAT32;
  const Buffer storage(corrects ? 2 * rows : rows);
  const View deltas{storage.data(), kFloat32, batch_stride, problem.forward.heads, 1};
  const View error_bounds =
      corrects ? View{storage.data() + rows, kFloat32, batch_stride, problem.forward.heads, 1} : View{};
  write_row_deltas(problem, ops, deltas, error_bounds);
  const BackwardPlan plan = plan_backward(problem, thread_count());
  const MaskBounds bounds(problem.forward);
  run_workers(std::ssize(plan.tasks), plan.cost, [&](TaskQueue& queue) {
    BackwardWorker worker(problem, bounds, ops, deltas, error_bounds, plan.block_rows);
    for (int64_t number = 0; queue.take(number);) worker.run(plan.tasks[number]);
  });
  if (!problem.accumulate) zero_padding(problem, ops);
  if (problem.d_sinks.present()) write_sink_gradients(problem, deltas);
  if (!problem.d_score_tensors.empty()) {
    TensorGradients gradients(problem, plan.block_rows);
    run_workers(gradients.shards(), plan.cost, [&](TaskQueue& queue) {
      BackwardWorker worker(problem, bounds, ops, deltas, error_bounds, plan.block_rows);
      TensorGradients::Adder adder(gradients, ops);
      for (int64_t shard = 0; queue.take(shard);) {
        for (const Work& block : adder.start(shard)) worker.run(block, adder);
      }
    });
    gradients.write();
  }
  if (!problem.d_bias.present()) return;

  const std::vector<BiasRegion> regions = bias_regions(problem);
  run_workers(std::ssize(regions), plan.cost, [&](TaskQueue& queue) {
    BackwardWorker worker(problem, bounds, ops, deltas, error_bounds, plan.block_rows);
    BiasSums sums(problem.d_bias);
    for (int64_t number = 0; queue.take(number);) worker.run(regions[number], sums);
  });
}

}  // namespace onchip::cpu
