// Follows common/quantize_recipe.h, which gives the reason for each step.
#include <cmath>

#include "common/quantize_recipe.h"
#include "cpu/buffer.hpp"
#include "cpu/instruction_sets.hpp"
#include "cpu/parallel.hpp"
#include "cpu/quantized.hpp"

namespace onchip::cpu {
namespace {

constexpr float kNotANumber = std::numeric_limits<float>::quiet_NaN();
// In multiply-adds of a matrix product.
constexpr double kWorkOfQuantizingAnElement = 256;

// The part of the rounding error that lies along the rows themselves.
struct Drift {
  float sum = 0;
  float squares = 0;

  void add(float stored, float x) {
    sum += (stored - x) * x;
    squares += x * x;
  }
};

class Quantizer {
 public:
  Quantizer(const Quantize& problem, const TileOps& ops)
      : inputs_(problem.inputs),
        ops_(ops),
        out_(inputs_, problem.q_out, problem.k_out, problem.v_out),
        depth_(out_.layout().depth) {
    const float gain = recipe::rotation_gain(depth_);
    for (int at = 0; at < depth_; ++at) signed_gains_[at] = recipe::flips_sign(at) ? -gain : gain;
  }

  void write_empty_block(int kv_head) const { out_.k_scale(out_.empty_slot(kv_head)) = 1; }

  void write_centres(const Work& head) const {
    if (head.keys.size() == 0) return;
    float* k_centres = out_.k_centres(head.sequence.index, head.kv_head);
    find_centres(inputs_.k, inputs_.head_dim, head, k_centres);
    rotate(k_centres);
    find_centres(inputs_.v, inputs_.v_head_dim, head, out_.v_centres(head.sequence.index, head.kv_head));
  }

  void write_query(RowIndex index, const float* k_centres) const {
    RowValues row;
    load_rotated(inputs_.q, index, row.data());
    float shift = 0;
    for (int at = 0; at < depth_; ++at) shift += row[at] * k_centres[at];
    const float gain = peak_of(row.data()).gain();
    const RowValues stored = rounded(row.data(), gain);
    Drift drift;
    for (int at = 0; at < depth_; ++at) drift.add(stored[at], row[at] * gain);
    ops_.store(stored.data(), 1, depth_, out_.q_row(index), false);
    out_.q_scale(index) = {recipe::fitted_scale(gain, drift.sum, drift.squares), shift};
  }

  // In both, block.keys are those of one slot, and `rows` has room for them.

  void write_keys(const Work& block, Matrix rows) const {
    const float* centres = out_.k_centres(block.sequence.index, block.kv_head);
    recipe::Peak peak;
    for (int key = 0; key < block.keys.size(); ++key) {
      float* row = rows.row(key);
      load_rotated(inputs_.k, block.key_index(block.keys.begin + key), row);
      for (int at = 0; at < depth_; ++at) row[at] -= centres[at];
      peak.bits = greater(peak.bits, peak_of(row).bits);
    }
    const float gain = peak.gain();
    Drift drift;
    for (int key = 0; key < block.keys.size(); ++key) {
      const float* row = rows.row(key);
      const RowValues stored = rounded(compensated(row, gain).data(), gain);
      ops_.store(stored.data(), 1, depth_, out_.k_row(block.key_index(block.keys.begin + key)), false);
      if (std::isnan(row[0])) continue;
      for (int at = 0; at < depth_; ++at) drift.add(stored[at], row[at] * gain);
    }
    out_.k_scale(first_place(block).slot) = recipe::fitted_scale(gain, drift.sum, drift.squares);
  }

  void write_values(const Work& block, Matrix rows) const {
    const int dim = inputs_.v_head_dim;
    const float* centres = out_.v_centres(block.sequence.index, block.kv_head);
    ops_.load(rows_at(inputs_.v, block.key_index(block.keys.begin)), block.keys.size(), dim, rows);
    float largest = 0;
    for (int key = 0; key < block.keys.size(); ++key) {
      for (int at = 0; at < dim; ++at) {
        const float value = rows.row(key)[at] - centres[at];
        const bool fits = std::abs(value) <= recipe::kLargestValue;
        rows.row(key)[at] = fits ? value : kNotANumber;
        if (fits) largest = greater(largest, std::abs(value));
      }
    }
    const int exponent = recipe::value_exponent(largest);
    QuantizedOperands::Place place = first_place(block);
    out_.v_exponent(place.slot) = static_cast<float>(exponent);
    for (int key = 0; key < block.keys.size(); ++key, ++place.key) {
      ops_.store(rows.row(key), recipe::power_of_two(-exponent), dim, out_.v_row(place), false);
    }
  }

  [[nodiscard]] const QuantizedOperands& operands() const { return out_; }

 private:
  [[nodiscard]] QuantizedOperands::Place first_place(const Work& block) const {
    return out_.place_of(block.sequence, block.kv_head, block.keys.begin);
  }

  void find_centres(const View& tensor, int dim, const Work& head, float* centres) const {
    const recipe::Samples samples = {head.keys.size()};
    std::array<std::array<float, recipe::kSampleGroups>, ONCHIP_MAX_HEAD_DIM> means;
    for (int group = 0; group < recipe::kSampleGroups; ++group) {
      std::array<double, ONCHIP_MAX_HEAD_DIM> sums = {};
      std::array<int, ONCHIP_MAX_HEAD_DIM> counts = {};
      for (int sample = 0; sample < samples.per_group(); ++sample) {
        RowValues row;
        ops_.load(rows_at(tensor, head.key_index(samples.key(group, sample))), 1, dim, {row.data(), 0});
        for (int at = 0; at < dim; ++at) {
          if (!std::isfinite(row[at])) continue;
          sums[at] += row[at];
          ++counts[at];
        }
      }
      for (int at = 0; at < dim; ++at) means[at][group] = static_cast<float>(sums[at] / greater(counts[at], 1));
    }
    for (int at = 0; at < dim; ++at) centres[at] = recipe::centre_of(means[at].data());
  }

  void rotate(float* row) const {
    for (int at = 0; at < depth_; ++at) row[at] *= signed_gains_[at];
    for (int span = 1; span < recipe::rotation_width(depth_); span *= 2) {
      for (int first = 0; first < depth_; first += 2 * span) {
        for (int at = first; at < first + span; ++at) {
          const float difference = row[at] - row[at + span];
          row[at] += row[at + span];
          row[at + span] = difference;
        }
      }
    }
  }

  void load_rotated(const View& tensor, RowIndex index, float* row) const {
    ops_.load(rows_at(tensor, index), 1, inputs_.head_dim, {row, 0});
    std::fill(row + inputs_.head_dim, row + depth_, 0.0F);
    rotate(row);
  }

  // The row times `gain`, as E4M3 holds it.
  [[nodiscard]] RowValues rounded(const float* row, float gain) const {
    std::array<u8, ONCHIP_MAX_HEAD_DIM> codes;
    RowValues stored;
    ops_.store(row, gain, depth_, QuantizedOperands::codes(codes.data()), false);
    ops_.load(QuantizedOperands::codes(codes.data()), 1, depth_, {stored.data(), 0});
    return stored;
  }

  // Turns a row that is not all finite into NaN.
  [[nodiscard]] recipe::Peak peak_of(float* row) const {
    if (!ops_.all_finite({row, 0}, 1, depth_)) {
      std::fill_n(row, depth_, kNotANumber);
      return {};
    }
    float largest = 0;
    for (int at = 0; at < depth_; ++at) largest = greater(largest, std::abs(row[at]));
    recipe::Peak best;
    double least_error = std::numeric_limits<double>::infinity();
    for (int phase = 0; phase < recipe::kPhases; ++phase) {
      const recipe::Peak peak = recipe::Peak::of(largest, phase);
      const float gain = peak.gain();
      const RowValues stored = rounded(row, gain);
      float squares = 0;
      for (int at = 0; at < depth_; ++at) {
        const float difference = stored[at] - row[at] * gain;
        squares += difference * difference;
      }
      const double error = squares / (double{gain} * gain);
      if (error >= least_error) continue;
      least_error = error;
      best = peak;
    }
    return best;
  }

  [[nodiscard]] RowValues compensated(const float* key, float gain) const {
    RowValues row = rounded(key, gain);
    Drift compensating;
    Drift others;
    for (int at = 0; at < depth_; ++at) (recipe::compensates(at) ? compensating : others).add(row[at], key[at] * gain);
    const float factor = recipe::compensation(others.sum, compensating.squares);
    for (int at = 0; at < depth_; ++at) row[at] = recipe::compensates(at) ? key[at] * factor : key[at];
    return row;
  }

  const Attention& inputs_;
  const TileOps& ops_;
  QuantizedOperands out_;
  int depth_;
  RowValues signed_gains_;
};

// The KV heads of all sequences, and the pieces that they are cut into once their centres are known.
struct QuantizePlan {
  std::vector<Work> heads, query_blocks, key_blocks;

  QuantizePlan(const Attention& inputs, const QuantizedLayout& layout) {
    for (int index = 0; index < inputs.batch; ++index) {
      for (int kv_head = 0; kv_head < inputs.kv_heads; ++kv_head) {
        Work head = whole_head(inputs, sequence_of(inputs, index), kv_head);
        heads.push_back(head);
        for (int64_t row = 0; row < head.rows; row += kPanelRows) query_blocks.push_back(head.slice(row, kPanelRows));
        const int keys = head.keys.end;
        for (int first = layout.first_key(keys); first < keys; first += layout.block_keys) {
          head.keys = {greater(first, 0), first + layout.block_keys};
          key_blocks.push_back(head);
        }
      }
    }
  }
};

}  // namespace

void quantize(const Quantize& problem, const TileOps& ops) {
  const Attention& inputs = problem.inputs;
  const Quantizer quantizer(problem, ops);
  const QuantizedLayout& layout = quantizer.operands().layout();
  // Padding of every kind is zeros.
  std::fill_n(static_cast<u8*>(problem.q_out), layout.q_bytes(), 0);
  std::fill_n(static_cast<u8*>(problem.k_out), layout.k_bytes(), 0);
  std::fill_n(static_cast<u8*>(problem.v_out), layout.v_bytes(), 0);
  for (int kv_head = 0; kv_head < inputs.kv_heads; ++kv_head) quantizer.write_empty_block(kv_head);

  const QuantizePlan plan(inputs, layout);
  const double work = kWorkOfQuantizingAnElement * (layout.q_rows + layout.k_rows) * layout.depth;
  const auto for_each = [&](const std::vector<Work>& tasks, const auto& visit) {
    run_workers(std::ssize(tasks), work, [&](TaskQueue& queue) {
      for (int64_t number = 0; queue.take(number);) visit(tasks[number]);
    });
  };
  for_each(plan.heads, [&](const Work& head) { quantizer.write_centres(head); });
  for_each(plan.key_blocks, [&](const Work& block) {
    const MatrixBuffer rows(block.keys.size(), greater(layout.depth, layout.v_columns));
    quantizer.write_keys(block, rows.from_row(0));
    quantizer.write_values(block, rows.from_row(0));
  });
  for_each(plan.query_blocks, [&](const Work& block) {
    const float* centres = quantizer.operands().k_centres(block.sequence.index, block.kv_head);
    for (int row = 0; row < block.rows; ++row) quantizer.write_query(block.query_index(row), centres);
  });
  for (const RowIndex index : unmatched_rows(inputs, inputs.cu_seqlens_q, inputs.q_tokens, inputs.heads)) {
    quantizer.operands().q_scale(index) = {1, 0};
  }
}

}  // namespace onchip::cpu
