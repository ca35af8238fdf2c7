// Numbers the tiles of a batch. The planner fills this in; the scheduler warp and the tests read it.
#pragma once

#include "common/divisor.h"
#include "common/sequences.h"
#include "common/work_order.h"

namespace onchip {

// A tile of one sequence, before a kernel gives its track and rank their meaning.
struct WorkItem {
  Sequence sequence;
  int track, rank;
};

// A tile keeps some tokens of one side of the attention on chip, and streams the other side.
struct WorkGrid {
  Sequences sequences;
  bool keeps_keys = false;
  Divisor tile_tokens;
  Divisor tracks;              // of a sequence
  Divisor sharing_tracks;      // neighbours that belong in one section, because they share a KV head
  int section_tokens = 0;      // streamed tokens, summed over KV heads, that a section should stay within
  int last_section_tiles = 0;  // the least that the last section should have
  WorkOrder order;             // of an unpacked batch; a packed one orders each sequence by itself
  // The pieces of a packed batch that get no tiles.
  int skipped_queries = -1;  // sequences with at most this many
  bool skips_strays = false;
  bool skips_negative_lengths = false;  // which mark the paged sequences that another launch takes

  [[nodiscard]] ONCHIP_CONSTEXPR int ranks(Lengths lengths) const {
    return tile_tokens.ceil(keeps_keys ? lengths.keys : lengths.queries);
  }

  [[nodiscard]] ONCHIP_CONSTEXPR int tiles_of(Lengths lengths) const { return ranks(lengths) * tracks.value(); }

  [[nodiscard]] ONCHIP_INLINE int tiles_of_piece(int i) const {
    if (skips_negative_lengths && i < sequences.count && sequences.kv_starts[i] < 0) return 0;
    const Lengths lengths = sequences.piece(i).lengths;
    return (i < sequences.count ? lengths.queries <= skipped_queries : skips_strays) ? 0 : tiles_of(lengths);
  }

  // For `count` sequences of these lengths, which must have tiles.
  [[nodiscard]] ONCHIP_CONSTEXPR WorkOrder order_of(int count, Lengths lengths, bool last) const {
    const int all = count * tracks.value();
    const u32 streamed = max(keeps_keys ? lengths.queries : lengths.keys, 1);
    const int kv_heads = clamped(static_cast<int>(section_tokens / streamed), 1, sharing_tracks.floor(all));
    const int section = kv_heads * sharing_tracks.value();
    const int wanted = last ? static_cast<int>(ceil_div<u32>(last_section_tiles, ranks(lengths))) : 0;
    const int wide = min(sharing_tracks.ceil(wanted) * sharing_tracks.value(), all);
    // About four bands; tiles so short that fewer than four would share a read are bound by memory.
    const int band = min(max(ranks(lengths) / 4, 4), ranks(lengths));
    return {all, ranks(lengths), section, wide, band, sharing_tracks.value()};
  }

  // `index` counts from the start of the piece, or of the batch if that is not packed.
  [[nodiscard]] ONCHIP_INLINE WorkItem item(int piece, int index) const {
    Sequence sequence;
    WorkOrder own = order;
    if (sequences.packed()) {
      sequence = sequences.piece(piece);
      own = order_of(1, sequence.lengths, piece == sequences.count - 1);
    }
    const WorkOrder::Item at = own.at(index);
    if (!sequences.packed()) sequence = sequences.unpacked(tracks.floor(at.track));
    return {sequence, tracks.remainder(at.track), at.rank};
  }
};

}  // namespace onchip
