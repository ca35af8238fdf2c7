// Follows common/quantize_recipe.h, which gives the reason for each step.
#include <bit>
#include <cmath>

#include "common/quantize_recipe.h"
#include "cpu/backend.hpp"
#include "cpu/buffer.hpp"
#include "cpu/centres.hpp"
#include "cpu/long_keys.hpp"
#include "cpu/parallel.hpp"
#include "cpu/quantized.hpp"

namespace onchip::cpu {
namespace {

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

class Rotation {
 public:
  explicit Rotation(int depth) : depth_(depth) {
    const float gain = recipe::rotation_gain(depth);
    for (int at = 0; at < depth; ++at) signed_gains_[at] = recipe::flips_sign(at) ? -gain : gain;
  }

  // Pads the row's `dim` channels with zeros first.
  void apply(float* row, int dim) const {
    std::fill(row + dim, row + depth_, 0.0F);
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

 private:
  int depth_;
  RowValues signed_gains_;
};

class Quantizer {
 public:
  Quantizer(const Attention& inputs, const QuantizedOperands& out, const TileOps& ops)
      : inputs_(inputs), ops_(ops), out_(out), type_(inputs.qk_type), depth_(out.layout().depth), rotation_(depth_) {}

  void write_value_centres(const Work& head) const {
    if (head.keys.size() > 0)
      find_value_centres(inputs_, ops_, head, out_.v_centres(head.sequence.index, head.kv_head));
  }

  // Needs the keys.
  void write_query(const Work& block, int number) const {
    const RowIndex index = block.query_index(number);
    RowValues row;
    ops_.load(rows_at(inputs_.q, index), 1, inputs_.head_dim, {row.data(), 0});
    rotation_.apply(row.data(), inputs_.head_dim);
    const float gain = peak_of(row.data(), recipe::queries_try_phases(type_, depth_)).gain(type_);
    const RowValues stored = rounded(row.data(), gain);
    Drift drift;
    for (int at = 0; at < depth_; ++at) drift.add(stored[at], row[at] * gain);
    ops_.store(stored.data(), 1, depth_, out_.q_row(index), false);
    QueryScale& result = out_.q_scale(index) = {scale_of(row.data(), gain, drift), 0};

    const Sequence& sequence = block.sequence;
    if (sequence.lengths.keys == 0 || std::isnan(row[0])) return;
    const int own_key = max(sequence.lengths.position(index.token - sequence.first_query), 0);
    const QuantizedOperands::Place place = out_.place_of(sequence, block.kv_head, own_key);
    const RowValues centre = out_.centre_of(place.slot, out_.key_scale(place).query_centre(), ops_);
    for (int at = 0; at < depth_; ++at) result.shift += (row[at] - stored[at] * result.scale) * centre[at];
  }

  // In both, block.keys are those of one slot, and `rows` has room for them.

  void write_keys(const Work& block, Matrix rows) const {
    const int count = block.keys.size();
    const QuantizedOperands::Place first = first_place(block);
    const auto place = [&](int key) { return QuantizedOperands::Place{first.slot, first.key + key}; };
    ops_.load(rows_at(inputs_.k, block.key_index(block.keys.begin)), count, inputs_.head_dim, rows);
    const KeyCentres centres(rows, count, inputs_.head_dim);
    for (int centre = 0; centre < kCentres; ++centre) write_centre(first.slot, centre, centres.at(centre));

    std::array<recipe::Peak, kQuantizedBlockKeys> peaks;
    recipe::Peak least{~0U};
    recipe::Peak most;
    bool spoilt = false;
    for (int key = 0; key < count; ++key) {
      float* row = rows.row(key);
      out_.key_scale(place(key)) = centres.chosen_by(row, key == 0, key == count - 1);
      const RowValues centre = out_.centre_of(first.slot, out_.key_scale(place(key)).centre(), ops_);
      rotation_.apply(row, inputs_.head_dim);
      for (int at = 0; at < depth_; ++at) row[at] -= centre[at];
      peaks[key] = peak_of(row, type_ == kE4M3);
      spoilt = spoilt || (type_ == kInt8 && std::isnan(row[0]));
      most.bits = max(most.bits, peaks[key].bits);
      if (peaks[key].bits > 3) least.bits = min(least.bits, peaks[key].bits);
    }
    if (out_.layout().fits_values)
      find_long_keys({rows, first.key, depth_}, block.keys.begin == 0, out_.key_block(first.slot).long_keys);

    const bool uneven = spoilt || centres.mixed() || recipe::keys_are_uneven(type_, {min(least.bits, most.bits)}, most);
    Drift drift;
    for (int key = 0; key < count; ++key) {
      const float* row = rows.row(key);
      const float gain = (uneven ? peaks[key] : most).gain(type_);
      const RowValues stored = rounded(type_ == kE4M3 ? compensated(row, gain).data() : row, gain);
      ops_.store(stored.data(), 1, depth_, out_.k_row(place(key)), false);
      if (uneven) drift = {};
      for (int at = 0; at < depth_ && !std::isnan(row[0]); ++at) drift.add(stored[at], row[at] * gain);
      KeyScale& own = out_.key_scale(place(key));
      if (uneven) own = own.with(scale_of(row, gain, drift));
    }
    out_.key_block(first.slot).scale = uneven ? 0 : scale_of(kZeroRow.data(), most.gain(type_), drift);
  }

  // Needs the keys.
  void write_values(const Work& block, Matrix rows, bool centred) const {
    constexpr int kSpoilt = 1000;  // as an exponent, too far from any other
    const int count = block.keys.size();
    const int dim = inputs_.v_head_dim;
    const float* centres = centred ? out_.v_centres(block.sequence.index, block.kv_head) : kZeroRow.data();
    ops_.load(rows_at(inputs_.v, block.key_index(block.keys.begin)), count, dim, rows);
    std::array<int, kQuantizedBlockKeys> exponents;
    int least = kMostValueExponent;
    int most = kLeastValueExponent;
    for (int key = 0; key < count; ++key) {
      float largest = 0;
      bool fits = true;
      for (int at = 0; at < dim; ++at) {
        const float magnitude = std::abs(rows.row(key)[at] -= centres[at]);
        fits = fits && magnitude <= recipe::kLargestValue;
        largest = max(largest, magnitude);
      }
      exponents[key] = fits ? recipe::value_exponent(largest) : kSpoilt;
      most = max(most, exponents[key]);
      if (largest > 0) least = min(least, exponents[key]);
    }

    QuantizedOperands::Place place = first_place(block);
    ValueBlock& notes = out_.value_block(place.slot, centred);
    notes.uneven = recipe::values_are_uneven(least, most);
    const int base = notes.uneven != 0 ? least : most;
    float phase = 0;
    if (out_.layout().fits_values && notes.uneven == 0) {
      const auto& long_keys = out_.key_block(place.slot).long_keys;
      phase =
          recipe::value_phase(best_value_phase({rows, place.key, dim}, long_keys, recipe::power_of_two(-base), ops_));
    }
    notes.exponent = static_cast<float>(base) + phase;
    const float gain_of_phase = std::exp2(-phase);
    for (int key = 0; key < count; ++key, ++place.key) {
      const int exponent = max(exponents[key], base);
      const float lift = exponent == kSpoilt ? kNaN : static_cast<float>(exponent - base);
      notes.lifts[place_in_block(place.key)] = std::bit_cast<u32>(lift) >> 16;
      if (exponent == kSpoilt) continue;
      std::array<u8, ONCHIP_MAX_FP8_HEAD_DIM> codes;
      ops_.store(rows.row(key), recipe::power_of_two(-exponent) * gain_of_phase, dim,
                 QuantizedOperands::codes(codes.data(), kE4M3), false);
      u8* const spread = out_.v_row(place, centred);
      for (int at = 0; at < dim; ++at) spread[QuantizedLayout::in_v_block(0, at)] = codes[at];
    }
  }

 private:
  [[nodiscard]] QuantizedOperands::Place first_place(const Work& block) const {
    return out_.place_of(block.sequence, block.kv_head, block.keys.begin);
  }

  void write_centre(i64 slot, int centre, RowValues row) const {
    rotation_.apply(row.data(), inputs_.head_dim);
    float largest = 0;
    for (int at = 0; at < depth_; ++at) largest = max(largest, std::abs(row[at]));
    const float scale = out_.key_block(slot).centre_scales[centre] = 1 / recipe::Peak::of(largest, 0).gain(type_);
    for (int at = 0; at < depth_; ++at) row[at] /= scale;
    for (int term = 0; term < 2; ++term) {
      const RowValues stored = rounded(row.data(), 1);
      ops_.store(stored.data(), 1, depth_, out_.centre_row(slot, centre, term), false);
      for (int at = 0; at < depth_; ++at) row[at] = (row[at] - stored[at]) / rest_unit(type_);
    }
  }

  // Of a row that peak_of() has seen.
  [[nodiscard]] float scale_of(const float* row, float gain, Drift drift) const {
    if (type_ == kE4M3) return recipe::fitted_scale(gain, drift.sum, drift.squares);
    return std::isnan(row[0]) ? kNaN : 1 / gain;
  }

  [[nodiscard]] RowValues rounded(const float* row, float gain) const {
    return rounded_row(row, depth_, gain, type_, ops_);
  }

  // Turns a row that is not all finite into NaN.
  [[nodiscard]] recipe::Peak peak_of(float* row, bool tries_phases) const {
    if (!ops_.all_finite({row, 0}, 1, depth_)) {
      std::fill_n(row, depth_, kNaN);
      return {};
    }
    float largest = 0;
    for (int at = 0; at < depth_; ++at) largest = max(largest, std::abs(row[at]));
    recipe::Peak best = recipe::Peak::of(largest, 0);
    double least_error = std::numeric_limits<double>::infinity();
    for (int phase = 0; phase < recipe::kPhases && tries_phases; ++phase) {
      const recipe::Peak peak = recipe::Peak::of(largest, phase);
      const double error = rounding_error(row, depth_, peak.gain(type_), type_, ops_);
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
  const QuantizedOperands& out_;
  int type_;
  int depth_;
  Rotation rotation_;
};

// In pieces, so that it runs on all threads and can be interrupted: gigabytes of new pages take seconds.
void fill_with_zeros(void* data, int64_t bytes) {
  constexpr int64_t kPiece = 1 << 20;
  for_each_task(ceil_div(bytes, kPiece), double(bytes), [&](int64_t piece) {
    std::fill_n(static_cast<u8*>(data) + piece * kPiece, min(kPiece, bytes - piece * kPiece), 0);
  });
}

}  // namespace

void quantize(const Quantize& problem, const TileOps& ops) {
  const Attention& inputs = problem.inputs;
  const QuantizedOperands operands(inputs, problem.q_out, problem.k_out, problem.v_out);
  const Quantizer quantizer(inputs, operands, ops);
  const QuantizedLayout& layout = operands.layout();
  // Padding of every kind is zeros.
  fill_with_zeros(problem.q_out, layout.q_bytes());
  fill_with_zeros(problem.k_out, layout.k_bytes());
  fill_with_zeros(problem.v_out, layout.v_bytes());

  const std::vector<Work> heads = whole_heads(inputs);
  std::vector<Work> query_blocks, key_blocks;
  for (const Work& head : heads) {
    for (int64_t row = 0; row < head.rows; row += kPanelRows) query_blocks.push_back(head.slice(row, kPanelRows));
    for (int first = QuantizedLayout::first_key(head.keys.end); first < head.keys.end; first += kQuantizedBlockKeys) {
      key_blocks.emplace_back(head).keys = {max(first, 0), first + kQuantizedBlockKeys};
    }
  }
  const double work = kWorkOfQuantizingAnElement *
                      (layout.q_rows + layout.kv_heads * layout.slots * kQuantizedBlockKeys) * layout.depth;
  const auto for_each = [&](const std::vector<Work>& tasks, const auto& visit) {
    for_each_task(std::ssize(tasks), work, [&](int64_t number) { visit(tasks[number]); });
  };
  if (layout.centred_values) for_each(heads, [&](const Work& head) { quantizer.write_value_centres(head); });
  for_each(key_blocks, [&](const Work& block) {
    const MatrixBuffer rows(block.keys.size(), max(layout.depth, layout.v_columns));
    quantizer.write_keys(block, rows.from_row(0));
    if (layout.plain_values) quantizer.write_values(block, rows.from_row(0), false);
    if (layout.centred_values) quantizer.write_values(block, rows.from_row(0), true);
  });
  for_each(query_blocks, [&](const Work& block) {
    for (int row = 0; row < block.rows; ++row) quantizer.write_query(block, row);
  });
  for_each_padding_row(inputs, inputs.cu_seqlens_q, inputs.q_tokens, inputs.heads, [&](RowIndex index) {
    operands.q_scale(index) = {1, 0};
  });
}

}  // namespace onchip::cpu
