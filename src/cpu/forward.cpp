#include "cpu/forward.hpp"

#include <algorithm>
#include <cmath>

#include "cpu/backend.hpp"
#include "cpu/forward_plan.hpp"
#include "cpu/key_list.hpp"
#include "cpu/parallel.hpp"
#include "cpu/quantized.hpp"
#include "cpu/scoring.hpp"

namespace onchip::cpu {
namespace {

// A row before normalisation. Max and sum stay apart because a large LSE has no bits left for the sum.
struct RowSums {
  float max = kMinusInfinity;
  float sum = 0;
  const float* values = kZeroRow.data();
};

void finish_row(const Attention& problem, const TileOps& ops, RowIndex index, RowSums row) {
  // Keys whose scores are all -inf count for nothing, whatever their values.
  const float* values = row.sum == 0 ? kZeroRow.data() : row.values;
  float weight = 1;
  const float sink = problem.sinks.present() ? float_at(problem.sinks, {0, 0, index.head}) : kMinusInfinity;
  if (sink != kMinusInfinity) {
    const float max = std::max(row.max, sink);
    weight = std::exp(row.max - max);
    row = {max, row.sum * weight + std::exp(sink - max)};
  }
  ops.store(values, row.sum == 0 ? 0 : weight / row.sum, problem.v_head_dim, rows_at(problem.out, index), false);
  if (problem.lse.present()) float_at(problem.lse, index) = row.max + std::log(row.sum);
}

// Holds the partial results of split-KV until all parts are done.
class PartialResults {
 public:
  PartialResults(int64_t count, int dim) : dim_(dim), rows_(count), values_(count, dim) {}

  void keep(int64_t index, const RowSums& row) {
    std::copy_n(row.values, dim_, values_.row(index));
    rows_[index] = {row.max, row.sum, values_.row(index)};
  }

  RowSums join(const ForwardPlan::Split& split, int64_t row, RowValues& values) const {
    const auto part_at = [&](int part) { return rows_[split.first_partial + part * split.head.rows + row]; };
    RowSums whole = {.values = values.data()};
    values.fill(0);
    for (int part = 0; part < split.parts; ++part) whole.max = std::max(whole.max, part_at(part).max);
    for (int part = 0; part < split.parts; ++part) {
      const RowSums sums = part_at(part);
      const float weight = sums.max == kMinusInfinity ? 0 : std::exp(sums.max - whole.max);
      whole.sum += weight * sums.sum;
      for (int at = 0; at < dim_; ++at) values[at] += weight * sums.values[at];
    }
    return whole;
  }

 private:
  int dim_;
  std::vector<RowSums> rows_;
  MatrixBuffer values_;
};

// One thread's online softmax over a block of rows.
class ForwardWorker {
 public:
  ForwardWorker(const Attention& problem, const ForwardInputs& inputs, const MaskBounds& bounds, const TileOps& ops,
                int max_rows)
      : problem_(problem),
        ops_(ops),
        scoring_(problem, bounds, ops),
        q_(ops, inputs.q, max_rows, RowOperand::Use::kDotOnly),
        k_(ops, inputs.k),
        v_(ops, inputs.v),
        // Past its dim, a row of a tile must hold zeros up to the next whole vector.
        shares_tile_(problem.v_in_k && !problem.eight_bits() && problem.v_head_dim % ops.lanes == 0),
        out_(max_rows, problem.v_head_dim),
        scores_(kTileKeys * kPanelRows) {}

  void attend(const Work& work) {
    start(work);
    const auto load = [&](Range tile) {
      k_.load(work, tile);
      if (!shares_tile_) v_.load(work, tile);
    };
    scoring_.for_each_tile(visible_keys(problem_, work), panels_, load,
                           [&](int index, Range keys) { add_keys(index, keys); });
  }

  [[nodiscard]] RowSums result(int row) const {
    const RunningSoftmax& softmax = softmaxes_[row / kPanelRows];
    return {softmax.max[row % kPanelRows], softmax.sum[row % kPanelRows], out_.row(row)};
  }

 private:
  void start(const Work& work) {
    q_.load(work);
    out_.zero(work.rows);
    panels_.resize(ceil_div<int64_t>(work.rows, kPanelRows));
    softmaxes_.resize(panels_.size());
    for (int index = 0; index < std::ssize(panels_); ++index) {
      scoring_.describe(work.slice(index * kPanelRows, kPanelRows), panels_[index]);
      softmaxes_[index].reset();
    }
  }

  void add_keys(int index, Range keys) {
    const Panel& panel = panels_[index];
    const ScoreTile scores = {scores_.data(), keys};
    q_.dot(index, k_, problem_.scale, scores);
    scoring_.modify(panel, scores, nullptr);
    scoring_.fill_hidden(panel, scores, kMinusInfinity);
    PerRow<float> rescale;
    ops_.advance_softmax(panel, scores, softmaxes_[index], rescale);
    scoring_.apply_dropout(panel, scores);
    const Matrix values = (shares_tile_ ? k_ : v_).from_key(keys.begin);
    scoring_.sum_over_keys(panel, scores, values, problem_.v_head_dim, rescale, out_.from_row(index * kPanelRows));
  }

  const Attention& problem_;
  const TileOps& ops_;
  Scoring scoring_;
  RowOperand q_;
  KeyOperand k_, v_;
  bool shares_tile_;
  MatrixBuffer out_;
  Buffer scores_;
  std::vector<Panel> panels_;
  std::vector<RunningSoftmax> softmaxes_;
};

}  // namespace

void attend(const Attention& problem, const ForwardInputs& inputs, const TileOps& ops) {
  const ForwardPlan plan = plan_forward(problem, thread_count(), inputs.pages);
  PartialResults partials(plan.partials, problem.v_head_dim);
  const MaskBounds bounds(problem);
  run_workers(std::ssize(plan.tasks), plan.cost, [&](TaskQueue& queue) {
    ForwardWorker worker(problem, inputs, bounds, ops, plan.max_task_rows);
    KeyList list(problem);
    for (int64_t number = 0; queue.take(number);) {
      const ForwardPlan::Task& task = plan.tasks[number];
      list.for_each_part(task.work, [&](const Work& work) {
        worker.attend(work);
        for (int row = 0; row < work.rows; ++row) {
          if (task.first_partial == ForwardPlan::kUnsplit) {
            finish_row(problem, ops, work.query_index(row), worker.result(row));
          } else {
            partials.keep(task.first_partial + row, worker.result(row));
          }
        }
      });
    }
  });

  for_each_task(std::ssize(plan.splits), 4.0 * plan.partials * problem.v_head_dim, [&](int64_t number) {
    const ForwardPlan::Split& split = plan.splits[number];
    RowValues values;
    for (int64_t row = 0; row < split.head.rows; ++row) {
      finish_row(problem, ops, split.head.query_index(row), partials.join(split, row, values));
    }
  });

  for_each_padding_row(problem, problem.cu_seqlens_q, problem.q_tokens, problem.heads,
                       [&](RowIndex index) { finish_row(problem, ops, index, {}); });
}

void forward(const Attention& problem, const TileOps& ops) {
  if (problem.eight_bits()) return forward_in_eight_bits(problem, ops);
  attend(problem, {{problem.q, problem.head_dim}, {problem.k, problem.head_dim}, {problem.v, problem.v_head_dim}}, ops);
}

}  // namespace onchip::cpu
