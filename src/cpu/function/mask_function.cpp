#include "cpu/function/mask_function.hpp"

#include "cpu/sequences.hpp"

namespace onchip::cpu {
namespace {

RowBox box_of(std::span<const Panel> panels) {
  const Panel& first = panels.front();
  const Panel& last = panels.back();
  Range heads = {first.index[0].head, first.index[0].head + 1};
  for (const Panel& panel : panels) {
    for (const RowIndex& row : std::span(panel.index).first(panel.rows)) {
      heads = {min(heads.begin, row.head), max(heads.end, row.head + 1)};
    }
  }
  const Range rows = {first.position[0] - first.first_position, last.position[last.rows - 1] - last.first_position + 1};
  return {first.sequence, heads, rows, first.first_position};
}

}  // namespace

MaskFunction::MaskFunction(const Function& function, const MaskBounds& bounds, const TileOps& ops, bool one_head)
    : bounds_(bounds), ops_(ops), result_(function.result()), evaluator_(function, {&result_, 1}, ops, one_head) {}

// The stride doubles while it finds nothing, so a long run of hidden keys costs its logarithm.
Range MaskFunction::skip_hidden(std::span<const Panel> panels, Range keys) const {
  if (keys.size() == 0) return keys;
  const RowBox box = box_of(panels);
  for (int64_t tiles = 1; tiles > 0 && keys.size() > 0;) {
    const int end = static_cast<int>(min<int64_t>(first_tile(keys).end + (tiles - 1) * kTileKeys, keys.end));
    const bool is_hidden = !bounds_.of(box, {keys.begin, end}).kept;
    if (is_hidden) keys.begin = end;
    tiles = is_hidden ? tiles * 2 : tiles / 2;
  }
  return keys;
}

MaskContent MaskFunction::bound(const Panel& panel, Range keys) const { return bounds_.of(box_of({&panel, 1}), keys); }

void MaskFunction::hide(const Panel& panel, KeptKeys& kept) {
  evaluator_.for_each_strip(panel, kept.keys, nullptr, [&](int first, LineCount count) {
    ops_.hide_false(evaluator_.output(result_), kept.keys.begin + first, count, kept);
  });
}

}  // namespace onchip::cpu
