#include "cpu/masks.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "cpu/backend.hpp"
#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

static_assert(kWordKeys == MaskLayout::kCellSide && std::endian::native == std::endian::little);

// Bit i says whether byte i is not 0.
u32 bits_of_eight(const u8* flags) {
  constexpr u64 kLowBits = 0x7F7F7F7F7F7F7F7F;
  u64 bytes = 0;
  std::memcpy(&bytes, flags, sizeof bytes);
  const u64 top_bits = (((bytes & kLowBits) + kLowBits) | bytes) & ~kLowBits;
  // The product moves each of them into the top byte, with no carries.
  return static_cast<u32>(top_bits * 0x0002040810204081 >> 56);
}

// Bit i keeps key `first + i` of a row of bools. Keys from `end` on are not read, and give 0.
u32 word_of_bools(const View& mask, RowIndex index, int first, int end) {
  const u8* flags = mask.as<u8>() + offset_of(mask, index) + first * mask.dim_stride;
  const int count = min(end - first, kWordKeys);
  u32 word = 0;
  int bit = 0;
  for (; mask.dim_stride == 1 && bit + 8 <= count; bit += 8) word |= bits_of_eight(flags + bit) << bit;
  for (; bit < count; ++bit) word |= u32{flags[bit * mask.dim_stride] != 0} << bit;
  return word;
}

// The same for a mask over the new tokens alone, which keeps every older key.
u32 word_of_tree(const View& mask, const Panel& panel, int row, int first, int end) {
  const int first_new = panel.first_position;
  const int older = max(first_new - first, 0);
  if (older >= min(end - first, kWordKeys)) return ~0U;
  const RowIndex index = {panel.sequence, panel.position[row] - first_new, 0};
  return word_of_bools(mask, index, first + older - first_new, end - first_new) << older | low_bits(older);
}

void prepare_band(const View& mask, const PreparedMask& prepared, int batch, int band, int head) {
  const MaskLayout& layout = prepared.layout;
  const i64 plane = layout.plane(batch, head);
  MaskCells* spans = prepared.band(plane, band);
  std::fill_n(spans, layout.spans(), MaskCells{});
  for (int query = band * kWordKeys; query < min((band + 1) * kWordKeys, layout.queries); ++query) {
    for (int index = 0; index < layout.words(); ++index) {
      u32 word = word_of_bools(mask, {batch, query, head}, index * kWordKeys, layout.keys);
      const int count = min(layout.keys - index * kWordKeys, kWordKeys);
      if (word >> (count - 1) != 0) word |= ~low_bits(count);
      prepared.row(plane, query)[index] = word;
      spans[index / kWordKeys].kept |= u32{word != 0} << index % kWordKeys;
      spans[index / kWordKeys].hidden |= u32{word != ~0U} << index % kWordKeys;
    }
  }
}

}  // namespace

void prepare_mask(const PrepareMask& problem) {
  const MaskLayout& layout = problem.layout;
  const PreparedMask prepared = PreparedMask::at(problem.prepared, layout);
  for_each_row(layout.batch, layout.bands(), layout.heads, int64_t{kWordKeys} * layout.keys,
               [&](RowIndex band) { prepare_band(problem.mask, prepared, band.batch, band.token, band.head); });
}

MaskTile::MaskTile(const Attention& problem, const MaskBounds& bounds, const TileOps& ops)
    : is_tree_(problem.tree_mask.present()),
      mask_(is_tree_ ? problem.tree_mask : problem.mask),
      bias_(problem.bias),
      ops_(ops),
      bias_rows_(bias_.present() ? kPanelRows : 0, kTileKeys),
      bias_storage_(bias_.present() ? kTileKeys * kPanelRows : 0) {
  if (problem.mask_mod.present()) function_.emplace(problem.mask_mod, bounds, ops, problem.heads == problem.kv_heads);
  if (mask_.dtype != ONCHIP_PREPARED_MASK) return;
  const Lengths lengths = {problem.q_tokens, problem.kv_tokens};
  prepared_ = PreparedMask::at(mask_.data, MaskLayout::of(mask_, problem.batch, problem.heads, lengths));
}

Range MaskTile::load(const Panel& panel, Range keys) {
  if (keys.size() == 0 || !(mask_.present() || bias_.present() || function_)) return keys;
  MaskContent content = {.kept = true, .hidden = is_tree_ ? keys.end > panel.first_position : mask_.present()};
  if (mask_.dtype == ONCHIP_PREPARED_MASK) content = prepared_content(panel, keys);
  const MaskContent by_function = function_ ? function_->bound(panel, keys) : MaskContent{.kept = true};
  if (!content.kept || !by_function.kept) return {};

  kept_.reset(keys);
  hides_some_ = false;
  if (content.hidden) read_mask(panel, keys);
  if (function_ && by_function.hidden) function_->hide(panel, kept_);
  if (content.hidden || by_function.hidden) keys = narrow_to_kept(panel);
  if (keys.size() == 0 || !bias_.present()) return keys;
  read_bias(panel, keys);
  return narrow_to_kept(panel);
}

MaskContent MaskTile::prepared_content(const Panel& panel, Range keys) const {
  const Range tokens = {panel.index[0].token, panel.index[panel.rows - 1].token + 1};
  MaskContent content;
  const auto [first, last] = std::ranges::minmax(std::span(panel.index).first(panel.rows), {}, &RowIndex::head);
  for (int head = first.head; head <= last.head; ++head) {
    const MaskContent of_head = prepared_.content(prepared_.layout.plane(first.batch, head), tokens, keys);
    content = {content.kept || of_head.kept, content.hidden || of_head.hidden};
  }
  return content;
}

void MaskTile::read_mask(const Panel& panel, Range keys) {
  const auto read = [&](int row, int first) {
    if (is_tree_) return word_of_tree(mask_, panel, row, first, keys.end);
    const RowIndex index = panel.index[row];
    if (mask_.dtype == ONCHIP_BOOL) return word_of_bools(mask_, index, first, keys.end);
    return prepared_.bits_from(prepared_.row(prepared_.layout.plane(index.batch, index.head), index.token), first);
  };
  for (int row = 0; row < panel.rows; ++row) {
    for (int word = 0; word * kWordKeys < keys.size(); ++word) {
      kept_.words[word][row] &= read(row, keys.begin + word * kWordKeys);
    }
  }
}

void MaskTile::read_bias(const Panel& panel, Range keys) {
  for (int row = 0; row < panel.rows; ++row) {
    ops_.load(rows_at(bias_, panel.index[row], keys.begin), 1, keys.size(), bias_rows_.from_row(row));
  }
  bias_tile_ = {bias_storage_.data(), keys};
  ops_.transpose(bias_rows_.from_row(0), panel.rows, keys.size(), bias_tile_.data);
  ops_.hide_minus_infinity(panel, bias_tile_, kept_);
}

Range MaskTile::narrow_to_kept(const Panel& panel) {
  Range keys = {kept_.keys.end, kept_.keys.begin};
  for (int word = 0; word < kTileWords; ++word) {
    u32 by_any = 0;
    u32 by_all = ~0U;
    for (int row = 0; row < panel.rows; ++row) {
      by_any |= kept_.words[word][row];
      by_all &= kept_.words[word][row];
    }
    const int first = kept_.keys.begin + word * kWordKeys;
    hides_some_ |= by_all != low_bits(kept_.keys.end - first);
    if (by_any == 0) continue;
    keys = {min(keys.begin, first + std::countr_zero(by_any)), first + kWordKeys - std::countl_zero(by_any)};
  }
  return keys;
}

bool MaskTile::hides(int row, int key) const {
  const int bit = key - kept_.keys.begin;
  return hides_some_ && (kept_.words[bit / kWordKeys][row] >> bit % kWordKeys & 1) == 0;
}

void MaskTile::fill_hidden(const Panel& panel, ScoreTile tile, float value) const {
  if (hides_some_) ops_.fill_unkept(panel, kept_, tile, value);
}

void MaskTile::add_bias(const Panel& panel, ScoreTile scores) const {
  if (bias_.present()) ops_.add_bias(panel, bias_tile_, scores);
}

}  // namespace onchip::cpu
