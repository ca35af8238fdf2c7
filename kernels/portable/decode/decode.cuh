// The decode kernel. The one to four warps of a KV head stream its keys through a cp.async ring of their own, and leave
// partial results for decode_combine.
#pragma once

#include "common/cursor.cuh"
#include "portable/decode/rows.cuh"
#include "portable/decode/stream_k.cuh"

namespace onchip {

class HeadWarps {
 public:
  ONCHIP_INLINE HeadWarps(const DecodeParams& params, u32 shared) : params_(params) {
    const int warp = ptx::uniform(threadIdx.x / 32);
    member_ = warp % kHeadWarps;
    in_cta_ = warp / kHeadWarps;
    ring_ = shared + in_cta_ * (kStages * kStepBytes + kHeadWarps * kConfig.parked_bytes());
    const int in_grid = blockIdx.x * (kWarps / kHeadWarps) + in_cta_;
    worker_ = params.work.worker_heads.floor(in_grid);
    in_worker_ = params.work.worker_heads.remainder(in_grid);
  }

  // Works through the worker's stream-K range, and returns false if that must be laid out again.
  //
  // Under PDL the first pass is `speculative`: the previous kernel may still change what it reads. So it writes
  // nothing, and only prefetches its first keys into L2, until it has waited for that kernel and confirmed the lengths.
  ONCHIP_INLINE bool run(const StreamK& stream_k, bool speculative) {
    const int per_worker = stream_k.per_worker();
    // Prefetching more than half of a short call would hold up the previous kernel, and gain nothing.
    int prefetch_steps =
        speculative ? clamped((per_worker + 1) / 2, 1, params_.prefetch_steps) + !stream_k.is_small() : 0;
    if (!speculative) stream_k.publish(params_.parts.lists);
    Range left{worker_ * per_worker, min(worker_ * per_worker + per_worker, stream_k.length())};
    for (auto [index, start] = stream_k.find(left.begin); left.size() > 0 && (!speculative || prefetch_steps > 0);) {
      const DecodeSequence own = stream_k.at(index);
      if (const int end = start + own.cost * params_.work.sets; end <= left.begin) {
        start = end;
        if (++index == params_.work.sequences.count) break;  // lengths can change under a speculative pass
        continue;
      }
      const DecodePart part = params_.work.first_part(own, {left.begin - start, left.end - start}, worker_);
      left.begin = start + part.next;
      if (part.steps.size() == 0) continue;
      const Keys keys{own.sequence,
                      part.set * params_.work.worker_heads.value() + in_worker_,
                      {own.keys.begin + part.steps.begin * kStepKeys,
                       min(own.keys.begin + part.steps.end * kStepKeys, own.keys.end)}};
      if (speculative) {
        prefetch(keys, prefetch_steps, stream_k.is_small());
        if (!stream_k.is_small()) continue;
        wait_for_inputs();
      }
      const CacheSlot first = find(keys, keys.range.begin);  // this load overlaps those that confirm
      if (speculative && !confirm(stream_k)) return false;
      attend(keys, first, part.slot);
      speculative = false;
      prefetch_steps = 0;  // so that it holds no register across attend()
    }
    if (!speculative) return true;
    wait_for_inputs();
    return confirm(stream_k);
  }

 private:
  static constexpr int kStepKeys = kHeadWarps * kWarpKeys;
  static constexpr int kStepBytes = kConfig.bytes_of(kStepKeys);

  struct Keys {
    const Sequence& sequence;
    int kv_head;
    Range range;
  };

  ONCHIP_INLINE KvBlock block(Cursor<kStages> at, int key) const {
    return KvBlock(ring_ + at.stage() * kStepBytes + key / kBlockKeys * kConfig.bytes_of(kBlockKeys));
  }

  static ONCHIP_INLINE void wait_for_inputs() {
    ptx::wait_for_previous_kernel();
    ptx::forget_loads();
  }

  // All warps of a CTA get the same answer.
  ONCHIP_INLINE bool confirm(const StreamK& stream_k) const {
    const bool holds = stream_k.still_holds();
    if (holds) stream_k.publish(params_.parts.lists);
    return holds;
  }

  // This lane's key in the step that begins at `first_key`.
  ONCHIP_INLINE CacheSlot find(const Keys& keys, int first_key) const {
    const int key = first_key + member_ * kWarpKeys + ptx::lane() % kWarpKeys;
    return CacheSlot::of(params_.pages, keys.sequence.index, key, keys.range);
  }

  ONCHIP_INLINE void prefetch(const Keys& keys, int& steps_left, bool small_batch) const {
#pragma unroll 1
    for (int key = keys.range.begin; key < keys.range.end && steps_left > 0; key += kStepKeys, --steps_left) {
      const CacheSlot slot = find(keys, key);
      // A large batch is always laid out again, and its last prefetch keeps the memory busy meanwhile.
      if (steps_left == 1 && !small_batch) ptx::wait_for_previous_kernel();
      KvBlock::prefetch(params_, slot, keys.kv_head);
      __syncwarp();
    }
  }

  // The ring drains between parts; the warps of other heads keep the memory busy meanwhile.
  ONCHIP_INLINE void attend(const Keys& own, CacheSlot slot, int part_slot) const {
    const Range keys = own.range;
    DecodeRows rows(params_, own.sequence, own.kv_head, member_ * kDecodeWarpRows);
    // Queries that take long to prepare do so while the first keys are under way.
    constexpr bool kPreparesLate = kCache == kInt8Cache || kOffsetKeys;
    const auto prepare = [&] { rows.prepare(ring_ + kStages * kStepBytes + member_ * kConfig.parked_bytes()); };
    if constexpr (!kPreparesLate) prepare();
    Cursor<kStages> filled, used;
    int next = keys.begin;
    // The first rounds fill the whole ring. From then on one stage less is under way, which is fairer to other heads.
    const auto start_round = [&](int key) {
      // After this barrier, this step's keys are in, and the last step's stage is free.
      key <= keys.begin ? ptx::wait_for_copy_groups<kStages - 1>() : ptx::wait_for_copy_groups<kStages - 2>();
      if (params_.lockstep) {
        ptx::named_sync<32 * kWarps>(1);
      } else {
        kHeadWarps == 1 ? __syncwarp() : ptx::named_sync<32 * kHeadWarps>(1 + in_cta_);
      }
      if (key != keys.begin) {
        const int own_key = member_ * kWarpKeys;
        if (next < keys.end) block(filled, own_key).load(params_, own_key % kBlockKeys, slot, own.kv_head);
        ptx::commit_copy_group();
        filled.advance();
        slot = find(own, next += kStepKeys);
      }
    };
    int key = keys.begin - kStages * kStepKeys;
    if constexpr (kPreparesLate) {
#pragma unroll 1
      for (; key < keys.begin; key += kStepKeys) start_round(key);
      prepare();
    }
#pragma unroll 1
    for (; key < keys.end; key += kStepKeys) {
      start_round(key);
      if (key < keys.begin || !rows.exist()) continue;
#pragma unroll 1
      for (int i = 0; i < kStepKeys && key + i < keys.end; i += kBlockKeys) {
        rows.attend(block(used, i), key + i);
        if constexpr (kConfig.parked_columns() > 0) __syncwarp();  // or parked queries are read once and held
      }
      used.advance();
    }
    rows.store(part_slot);
    __syncwarp();  // or the compiler takes every loop around this for divergent
  }

  const DecodeParams& params_;
  int member_;  // this warp among those of the KV head
  int in_cta_;
  int worker_, in_worker_;
  u32 ring_;
};

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    onchip_decode(const __grid_constant__ DecodeParams params) {
  extern __shared__ __align__(128) char decode_shared[];
  __shared__ StreamK::Shared layout;
  if (!StreamK::cta_lists_parts()) ptx::let_next_kernel_start();
  HeadWarps warps(params, ptx::shared_address(decode_shared));
#pragma unroll 1
  for (bool early = !params.has_inputs; !warps.run(StreamK(params.work, layout), early); early = false) __syncthreads();
  ptx::wait_for_previous_kernel();  // so that what waits for this kernel has waited for that one
}

}  // namespace onchip
