// The decode kernel. Teams of one to four warps work alone, each streaming its keys through a ring of its own, and
// leave partial results for decode_merge.
#pragma once

#include "common/cursor.cuh"
#include "portable/decode/rows.cuh"
#include "portable/decode/stream_k.cuh"

namespace onchip {

class DecodeTeam {
 public:
  ONCHIP_INLINE DecodeTeam(const DecodeParams& params, u32 shared) : params_(params) {
    const int warp = ptx::uniform(threadIdx.x / 32);
    member_ = warp % kHeadWarps;
    in_block_ = warp / kHeadWarps;
    ring_ = shared + in_block_ * (kStages * kStepBytes + kHeadWarps * kConfig.parked_bytes());
    const int team = blockIdx.x * (kWarps / kHeadWarps) + in_block_;
    crew_ = params.work.worker_heads.floor(team);
    in_crew_ = params.work.worker_heads.remainder(team);
  }

  // A rehearsal runs while the kernel ahead finishes. What it reads may still change, so it writes nothing, and only
  // brings the first keys into L2. If its plan then still holds, it carries on in earnest. Returns whether it is done.
  ONCHIP_INLINE bool run(const Line& line, bool rehearse) {
    const int share = line.share();
    // More than half of a short call would hold up the kernel ahead, and gain nothing.
    to_prefetch_ = rehearse ? clamped((share + 1) / 2, 1, params_.prefetch_steps) + !line.is_small() : kInEarnest;
    if (!rehearse) line.publish(params_.parts.lists);
    Range left{crew_ * share, min(crew_ * share + share, line.length())};
    for (auto [index, start] = line.find(left.begin); left.size() > 0 && to_prefetch_ != 0;) {
      const DecodeSequence sequence = line.at(index);
      if (const int end = start + sequence.cost * params_.work.sets; end <= left.begin) {
        start = end;
        if (++index == params_.work.sequences.count) break;  // a rehearsal's lengths can change under it
        continue;
      }
      const DecodePart part = params_.work.first_part(sequence, {left.begin - start, left.end - start}, crew_);
      left.begin = start + part.next;
      if (part.steps.size() > 0) stream(line, sequence, part);
    }
    if (to_prefetch_ == kInEarnest) return true;
    wait_for_inputs();
    return confirm(line);
  }

 private:
  static constexpr int kInEarnest = -1;
  static constexpr int kStepKeys = kHeadWarps * kWarpKeys;
  static constexpr int kStepBytes = kConfig.bytes_of(kStepKeys);

  ONCHIP_INLINE Chunk chunk(Cursor<kStages> at, int key) const {
    return Chunk(ring_ + at.stage() * kStepBytes + key / kChunkKeys * kConfig.bytes_of(kChunkKeys));
  }

  static ONCHIP_INLINE void wait_for_inputs() {
    ptx::wait_for_previous_kernel();
    ptx::forget_loads();
  }

  // All warps of a block get the same answer.
  ONCHIP_INLINE bool confirm(const Line& line) {
    const bool holds = line.still_holds();
    if (holds) line.publish(params_.parts.lists);
    to_prefetch_ = holds ? kInEarnest : 0;
    return holds;
  }

  // The ring drains between parts: the other teams keep the memory busy meanwhile.
  ONCHIP_INLINE void stream(const Line& line, const DecodeSequence& own, const DecodePart& part) {
    const int kv_head = part.set * params_.work.worker_heads.value() + in_crew_;
    const Range keys{own.keys.begin + part.steps.begin * kStepKeys,
                     min(own.keys.begin + part.steps.end * kStepKeys, own.keys.end)};
    const auto find = [&](int first_key) {
      const int key = first_key + member_ * kWarpKeys + ptx::lane() % kWarpKeys;
      return CacheSlot::of(params_.pages, own.sequence.index, key, keys);
    };
    const bool rehearses = to_prefetch_ != kInEarnest;
    if (rehearses) {
#pragma unroll 1
      for (int key = keys.begin; key < keys.end && to_prefetch_ > 0; key += kStepKeys, --to_prefetch_) {
        const CacheSlot slot = find(key);
        // A large batch is planned again, and its last step keeps the memory busy meanwhile.
        if (to_prefetch_ == 1 && !line.is_small()) ptx::wait_for_previous_kernel();
        Chunk::prefetch(params_, slot, kv_head);
        __syncwarp();
      }
      if (!line.is_small()) return;
      wait_for_inputs();
    }
    CacheSlot slot = find(keys.begin);
    if (rehearses && !confirm(line)) return;
    DecodeRows rows(params_, own.sequence, kv_head, member_ * kDecodeWarpRows,
                    ring_ + kStages * kStepBytes + member_ * kConfig.parked_bytes());
    Cursor<kStages> filled, used;
    int next = keys.begin;
    // The first rounds fill the whole ring. From then on one stage less is under way, which is fairer to other teams.
#pragma unroll 1
    for (int key = keys.begin - kStages * kStepKeys; key < keys.end; key += kStepKeys) {
      // The whole team arrives and waits: this step's keys are in, and the last step's stage is free.
      key <= keys.begin ? ptx::wait_for_copy_groups<kStages - 1>() : ptx::wait_for_copy_groups<kStages - 2>();
      if (params_.lockstep) {
        ptx::named_sync<32 * kWarps>(1);
      } else {
        kHeadWarps == 1 ? __syncwarp() : ptx::named_sync<32 * kHeadWarps>(1 + in_block_);
      }
      if (key != keys.begin) {
        const int own_key = member_ * kWarpKeys;
        if (next < keys.end) chunk(filled, own_key).load(params_, own_key % kChunkKeys, slot, kv_head);
        ptx::commit_copy_group();
        filled.advance();
        slot = find(next += kStepKeys);
      }
      if (key < keys.begin || !rows.exist()) continue;
#pragma unroll 1
      for (int i = 0; i < kStepKeys && key + i < keys.end; i += kChunkKeys) {
        rows.attend(chunk(used, i), key + i);
        if constexpr (kConfig.parked_columns() > 0) __syncwarp();  // or parked queries are read once and held
      }
      used.advance();
    }
    rows.store(part.slot);
    __syncwarp();  // or the compiler takes every loop around this for divergent
  }

  const DecodeParams& params_;
  int member_, in_block_;
  int crew_, in_crew_;
  u32 ring_;
  int to_prefetch_;  // steps, in a rehearsal
};

extern "C" __global__ void __launch_bounds__(32 * kWarps, 1)
    onchip_decode(const __grid_constant__ DecodeParams params) {
  extern __shared__ __align__(128) char decode_shared[];
  __shared__ Line::Shared lines[2];
  if (!Line::block_lists()) ptx::let_next_kernel_start();
  DecodeTeam team(params, ptx::shared_address(decode_shared));
#pragma unroll 1
  for (int pass = params.follows_forward; !team.run(Line(params.work, lines[pass]), pass == 0); ++pass) {
  }
  ptx::wait_for_previous_kernel();  // so that what waits for this kernel has waited for that one
}

}  // namespace onchip
