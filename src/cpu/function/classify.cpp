// Classes the tiles of a mask function as empty, partial or full.
#include "cpu/backend.hpp"
#include "cpu/function/mask_function.hpp"
#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

// One thread's work on bands, each of which is all tiles of some rows.
class BandClassifier {
 public:
  BandClassifier(const Classify& problem, const MaskBounds& bounds, const TileOps& ops)
      : problem_(problem), bounds_(bounds), function_(problem.mask_mod, bounds, ops, true) {}

  void run(RowIndex band) {
    band_ = band;
    const int first = band.token * problem_.tile_rows;
    const Range rows = {first, min(first + problem_.tile_rows, problem_.lengths.queries)};
    box_ = {band.batch, {band.head, band.head + 1}, rows, problem_.lengths.position(0)};
    bisect({0, ceil_div(problem_.lengths.keys, problem_.tile_keys)});
  }

 private:
  void bisect(Range tiles) {
    const Range keys = {tiles.begin * problem_.tile_keys, min(tiles.end * problem_.tile_keys, problem_.lengths.keys)};
    MaskContent content = bounds_.of(box_, keys);
    if (content.kept && content.hidden) {
      const int middle = tiles.begin + tiles.size() / 2;
      if (middle > tiles.begin) {
        bisect({tiles.begin, middle});
        return bisect({middle, tiles.end});
      }
      content = exact_content(keys);
    }
    const auto flag = [&](const View& view, int tile) -> u8& {
      return view.as<u8>()[offset_of(view, band_) + tile * view.dim_stride];
    };
    for (int tile = tiles.begin; tile < tiles.end; ++tile) {
      flag(problem_.any_kept, tile) = content.kept ? 1 : 0;
      flag(problem_.all_kept, tile) = content.hidden ? 0 : 1;
    }
  }

  MaskContent exact_content(Range keys) {
    MaskContent all;
    Panel panel;
    panel.sequence = box_.batch;
    panel.first_position = box_.first_position;
    panel.index.fill(band_);
    for (int first_row = box_.rows.begin; first_row < box_.rows.end; first_row += kPanelRows) {
      panel.rows = min(kPanelRows, box_.rows.end - first_row);
      for (int row = 0; row < panel.rows; ++row) panel.position[row] = problem_.lengths.position(first_row + row);
      for (int key = keys.begin; key < keys.end; key += kTileKeys) {
        stop_if_cancelled();
        const MaskContent part = exact_content(panel, {key, min(key + kTileKeys, keys.end)});
        all = {all.kept || part.kept, all.hidden || part.hidden};
        if (all.kept && all.hidden) return all;
      }
    }
    return all;
  }

  MaskContent exact_content(const Panel& panel, Range keys) {
    if (const MaskContent bound = function_.bound(panel, keys); !bound.kept || !bound.hidden) return bound;
    KeptKeys kept;
    kept.reset(keys);
    const KeptKeys whole = kept;
    function_.hide(panel, kept);
    MaskContent content;
    for (int word = 0; word < kTileWords; ++word) {
      for (int row = 0; row < panel.rows; ++row) {
        content.kept |= kept.words[word][row] != 0;
        content.hidden |= kept.words[word][row] != whole.words[word][row];
      }
    }
    return content;
  }

  const Classify& problem_;
  const MaskBounds& bounds_;
  MaskFunction function_;
  RowIndex band_;
  RowBox box_;
};

}  // namespace

void classify_tiles(const Classify& problem, const TileOps& ops) {
  const double pairs = 1.0 * problem.batch * problem.heads * problem.lengths.queries * problem.lengths.keys;
  if (pairs == 0) return;
  const int64_t bands = ceil_div(problem.lengths.queries, problem.tile_rows);
  const MaskBounds bounds(problem.mask_mod, pairs);
  run_workers(bands * problem.batch * problem.heads, pairs, [&](TaskQueue& queue) {
    BandClassifier classifier(problem, bounds, ops);
    for (int64_t task = 0; queue.take(task);) {
      const int64_t plane = task / bands;
      classifier.run({static_cast<int>(plane / problem.heads), static_cast<int>(task % bands),
                      static_cast<int>(plane % problem.heads)});
    }
  });
}

}  // namespace onchip::cpu
