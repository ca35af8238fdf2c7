// What the kernel that lists blocks needs to know of either pass.
#pragma once

#include "common/backward_work.h"
#include "common/forward_work.h"
#include "common/function/values.h"
#include "common/mask_layout.h"

namespace onchip {

struct ListBlocksConfig {
  static constexpr KernelId kKernel{"list_blocks", "portable/mask/list_blocks.cuh"};

  bool backward = false;
  function::Kind function = {};

  bool operator==(const ListBlocksConfig&) const = default;
};

ONCHIP_INLINE void describe(const ForwardWork& work, ForwardTile& tile, const WorkItem& item) {
  work.describe(tile, item);
}

ONCHIP_INLINE void describe(const BackwardWork& work, BackwardTile& tile, const WorkItem& item) {
  work.describe(tile, item, work.tile_keys());
}

// A tile's blocks without the mask are its candidates. They are numbered as their turns are.
ONCHIP_CONSTEXPR Range candidates(const ForwardWork&, const ForwardTile& tile) { return {0, tile.blocks}; }

ONCHIP_CONSTEXPR Range candidates(const BackwardWork& work, const BackwardTile& tile) {
  const int first = work.block_splits.floor(tile.first_block);
  return {first, first + tile.blocks};
}

ONCHIP_CONSTEXPR MaskPatch patch_of(const ForwardWork& work, const ForwardTile& tile, int candidate) {
  const int key = tile.first_key + candidate * work.block_keys.value();
  return {key,
          {tile.first_head, tile.first_head + work.gqa_heads},
          {tile.first_token, tile.first_token + work.tile_tokens()},
          {key, key + work.block_keys.value()}};
}

ONCHIP_CONSTEXPR MaskPatch patch_of(const BackwardWork& work, const BackwardTile& tile, int candidate) {
  const int block = candidate * work.block_splits.value() + work.block_splits.remainder(tile.split);
  const int row = work.first_row(tile.sequence.lengths, block);
  return {block,
          {tile.first_head, tile.first_head + work.tile_heads},
          {row, row + work.block_rows.value()},
          {tile.first_key, tile.first_key + work.tile_keys()}};
}

// The kernel runs twice: first a warp makes each list, and then warps look across the lists of a line.
// Under a mask function a CTA makes each list, and the second run also fills in the StoredBits.
template <typename Work>
struct ListParams {
  static constexpr int kThreads = 256;
  static constexpr int kWarps = kThreads / 32;

  Work work;
  PreparedMask mask;
  BlockLists lists;
  bool across = false;
  bool runs_beside_previous = false;  // which is screen_keys
  bool sorts = false;                 // forward tiles, longest first
  int ctas_in_list = 0;               // that share its StoredBits

  [[nodiscard]] ONCHIP_CONSTEXPR int warps_in_line() const {
    if (across && !sorts) return lists.with_turns ? lists.capacity : 0;
    return lists.ranks.value();
  }
  [[nodiscard]] ONCHIP_CONSTEXPR i64 warps() const { return i64{lists.lines()} * warps_in_line(); }
};

}  // namespace onchip
