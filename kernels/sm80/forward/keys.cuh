// Loads a forward tile's blocks of K and V from any KeySource. The whole CTA calls each method.
//
// Unless the keys simply follow one another, each warp takes some neighbouring keys of a block, and each lane finds one
// of them. Bytes pass through registers: start() issues the loads, and finish() scales and stores what they brought.
#pragma once

#include "common/cache_slot.cuh"
#include "common/widen.cuh"
#include "sm80/forward/shared.cuh"

namespace onchip::sm80 {

class KeyLoader {
 public:
  static constexpr bool kFindsRows = kConfig.source.paged() || kScore.mask || kBiased;

  ONCHIP_INLINE KeyLoader(ForwardShared& shared, const ForwardParams& params, const ForwardTile& tile)
      : shared_(shared), params_(params), tile_(tile) {
    if constexpr (kIndexed) upcoming_ = listed_key(0);
  }

  // Moves on to this block, which must be the next.
  ONCHIP_INLINE void find(int number) {
    first_key_ = block_of(params_, tile_, number).id();
    if constexpr (kFindsRows) {
      const Sequence& sequence = tile_.sequence;
      Range wanted{tile_.first_seen, sequence.lengths.keys};
      int key = ptx::lane_here() < kWarpKeys ? first_key_ + own_row() : -1;
      if constexpr (kIndexed) {
        key = upcoming_;
        upcoming_ = listed_key(number + 1);
        wanted = tile_.unmasked;
        has_bad_key_ |= key < -1 || key >= sequence.lengths.keys;
        if (ptx::lane_here() < kWarpKeys) listed(number)[own_row()] = wanted.contains(key) ? key : -1;
      }
      const SpoiltKeys& spoilt = params_.masks.spoilt;
      if ((kScore.mask || kBiased) && spoilt.has(spoilt.of<kMaskFunction>(sequence, tile_.kv_head), key)) key = -1;
      slot_ = wanted.contains(key) ? CacheSlot{sequence.kv_origin, key} : CacheSlot{-1, -1};
      if (is_paged()) slot_ = CacheSlot::of(params_.pages, table_row(), key, wanted);
    }
  }

  // Keys that follow one another can be loaded without a branch: past the last block, they become zeros.
  template <typename To>
  ONCHIP_INLINE void start_keys(To& to, bool exist = true) {
    start<kConfig.head_dim - kConfig.source.rope_dim, kConfig.source.rope_dim>(to, params_.k, exist);
    if constexpr (kFormat == kInt8Cache) value_scale_ = has_row() ? *row_in<float>(params_.v.scales) : 0;
  }

  template <typename To>
  ONCHIP_INLINE void start_values(To& to) {
    start<kConfig.v_dim, 0>(to, params_.v);
  }

  template <typename To>
  ONCHIP_INLINE void finish_keys(To& to) const {
    if constexpr (kFormat == kInt8Cache) {
      restore_keys(to, int8_key_scale(row_scale_, value_scale_));
    } else if constexpr (kConfig.source.offset_keys) {
      restore_keys(to, row_scale_);
    } else {
      finish<kConfig.head_dim - kConfig.source.rope_dim>(to, row_scale_);
    }
  }

  template <typename To>
  ONCHIP_INLINE void finish_values(To& to) const {
    finish<kConfig.v_dim>(to,
                          kFormat == kInt8Cache ? int8_value_scale(row_scale_, kScore.function.scores) : row_scale_);
  }

  ONCHIP_INLINE int* listed(int number) const {
    return kIndexed ? shared_.listed[number % ForwardConfig::kListedBlocks] : nullptr;
  }

  // Whether this thread met an index that is out of range, or whose page is.
  ONCHIP_INLINE bool has_bad_key() const { return kIndexed && has_bad_key_; }

 private:
  static constexpr bool kBytes = kConfig.source.eight_bit_cache();
  static constexpr CacheFormat kFormat = kConfig.source.format;
  static constexpr bool kBlockScales = kFormat == kMicroscaledCache;
  static constexpr int kWarpKeys = kKeys / kWarps;
  static constexpr int kRounds = kWarpKeys / 4;
  static constexpr int kMostSlabs = ceil_div(max(kConfig.head_dim, kConfig.v_dim), kSlabColumns);

  static_assert(kRounds >= 1 && kWarpKeys <= 32);

  static ONCHIP_INLINE int own_row() { return ptx::thread_here() / 32 * kWarpKeys + ptx::lane_here(); }

  // In each round, eight lanes take one of the warp's keys.
  struct Rounds {
    u32 thread = ptx::thread_here();

    ONCHIP_INLINE int finder(int round) const { return 4 * round + thread % 32 / 8; }

    // Rows that are 8 apart have the same swizzle.
    template <typename To>
    ONCHIP_INLINE auto piece(const To& to, int round) const {
      auto found = to.piece(thread / 32 * kWarpKeys + finder(round % 2), thread % 8);
      found.address += round / 2 * 8 * kSlabRowBytes;
      return found;
    }

    template <typename T>
    ONCHIP_INLINE const T* row(const T* own, int round) const {
      return reinterpret_cast<const T*>(address_from_lane(own, finder(round)));
    }
  };

  ONCHIP_INLINE bool is_paged() const {
    return kIndexed ? params_.work.grid.sequences.is_paged : kConfig.source.paged();
  }

  ONCHIP_INLINE int table_row() const {
    return params_.table_rows == nullptr ? tile_.sequence.index : params_.table_rows[tile_.sequence.index];
  }

  ONCHIP_INLINE int listed_key(int number) const {
    if (ptx::lane_here() >= kWarpKeys || number >= tile_.blocks) return -1;
    return params_.lists.at(tile_.sequence, tile_.first_token, tile_.kv_head,
                            block_of(params_, tile_, number).id() + own_row());
  }

  ONCHIP_INLINE bool has_row() const { return (is_paged() ? params_.pages.checked(slot_.page) : slot_.page) >= 0; }

  // Of the lane's key; null if it has none.
  template <typename T>
  ONCHIP_INLINE const T* row_in(const View& view, int element_size = 1) const {
    return has_row() ? view.as<const T>() + view.offset(slot_.page, slot_.token, tile_.kv_head) * element_size
                     : nullptr;
  }

  template <int kDim, int kRopeDim, typename To>
  ONCHIP_INLINE void start(To& to, const StoredRows& from, bool exist = true) {
    if constexpr (!kFindsRows) {
      const View& view = from.numbers;
      const u16* const first = view.as<const u16>() + view.offset(tile_.sequence.kv_origin, first_key_, tile_.kv_head);
      const int first_row = max(tile_.first_seen, 0) - first_key_;
      to.template load<kThreads, kDim>(first, view.token_stride, {exist ? first_row : kKeys, kMaxTokens});
    } else if constexpr (!kBytes && kRopeDim == 0) {
      const u16* const own = row_in<u16>(from.numbers);
      const Rounds rounds;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const u16* const row = rounds.row(own, round);
        to.template copy_pieces<kDim % 8 == 0>(rounds.piece(to, round), {row, row != nullptr}, {0, kDim});
      }
    } else {
      start_parts<kDim, kRopeDim>(to, from);
    }
    if constexpr (kIndexed) has_bad_key_ |= slot_.token >= 0 && !has_row();
  }

  // For a row whose pieces are not all copied alike.
  template <int kDim, int kRopeDim, typename To>
  ONCHIP_INLINE void start_parts(To& to, const StoredRows& from) {
    const char* const own = row_in<char>(from.numbers, kBytes ? 1 : 2);
    const u16* const own_rope = kRopeDim > 0 ? row_in<u16>(params_.rope) : nullptr;
    const bool exponents = from.scales.dtype != kFloat32;
    const u8* const own_scales = kBlockScales ? row_in<u8>(from.scales, exponents ? 1 : 4) : nullptr;
    if constexpr (kBytes && !kBlockScales) {
      row_scale_ = !has_row()              ? 0
                   : params_.static_scales ? static_scale(from.scales, table_row(), tile_.kv_head)
                                           : *row_in<float>(from.scales);
    }
    has_exponents_ = exponents;
    const Rounds rounds;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto piece = rounds.piece(to, round);
      const char* const row = rounds.row(own, round);
      const u16* const rope = kRopeDim > 0 ? rounds.row(own_rope, round) : nullptr;
      const u8* const scales = kBlockScales ? rounds.row(own_scales, round) : nullptr;
#pragma unroll
      for (int slab = 0; slab < To::kSlabs; ++slab) {
        const int column = slab * kSlabColumns + piece.column;
        const u32 address = piece.address + slab * To::kSlabBytes;
        const bool is_stored = column < kDim, wanted = is_stored && row != nullptr;
        if (!is_stored) {
          ptx::copy_16_bytes_or_zeros(address, rope + (column - kDim), rope != nullptr && column < kDim + kRopeDim,
                                      ptx::Eviction::kNormal);
        } else if (!kBytes) {
          ptx::copy_16_bytes_or_zeros(address, row + 2 * column, wanted, ptx::Eviction::kNormal);
        }
        if (!kBytes || slab * kSlabColumns >= kDim) continue;
        codes_[round][slab] = ptx::load_8_bytes(row + column, wanted);
        if constexpr (kBlockScales)
          scales_[round][slab] = wanted ? block_scale_bits(from, scales, column, exponents) : 0;
      }
    }
  }

  template <int kDim, typename To>
  ONCHIP_INLINE void finish(To& to, float row_scale) const {
    if constexpr (kBytes) {
      const Rounds rounds;
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const auto piece = rounds.piece(to, round);
        float scale = kBlockScales ? 0 : __shfl_sync(ptx::kAllLanes, row_scale, rounds.finder(round));
#pragma unroll
        for (int slab = 0; slab < ceil_div(kDim, kSlabColumns); ++slab) {
          if constexpr (kBlockScales) scale = block_scale(scales_[round][slab], has_exponents_);
          const uint2 codes = codes_[round][slab];
          if (slab * kSlabColumns + piece.column >= kDim) continue;
          store_widened<kDtype, kFormat>(piece.address + slab * To::kSlabBytes, codes.x, codes.y, scale);
        }
      }
    }
  }

  // Like finish(), for keys that were rotated or offset.
  template <typename To>
  ONCHIP_INLINE void restore_keys(To& to, float row_scale) const {
    constexpr int kDim = kConfig.head_dim, kSlabs = ceil_div(kDim, kSlabColumns);
    const Rounds rounds;
#pragma unroll
    for (int round = 0; round < kRounds; ++round) {
      const auto piece = rounds.piece(to, round);
      const StoredKey<kFormat, kConfig.source.offset_keys, kDim, 8, kSlabs> key(
          codes_[round], __shfl_sync(ptx::kAllLanes, row_scale, rounds.finder(round)));
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        const int column = slab * kSlabColumns + piece.column;
        if (column >= kDim) continue;
        const uint4 x = key.template piece<kDtype>(slab, column, params_.k.offset, tile_.kv_head);
        ptx::store_shared_16_bytes(piece.address + slab * To::kSlabBytes, {x.x, x.y, x.z, x.w});
      }
    }
  }

  ForwardShared& shared_;
  const ForwardParams& params_;
  const ForwardTile& tile_;
  int first_key_;
  CacheSlot slot_;
  int upcoming_;  // the lane's key in the next block of a list
  bool has_bad_key_ = false;

  uint2 codes_[kRounds][kMostSlabs];
  u32 scales_[kRounds][kMostSlabs];
  float row_scale_;
  float value_scale_;  // beside that of an INT8 key
  bool has_exponents_;
};

}  // namespace onchip::sm80
