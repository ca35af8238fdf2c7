// The decode kernel. Teams of one to four warps work alone, each streaming its keys through a ring of its own, and
// leave partial results for decode_merge.
#pragma once

#include "common/pipeline.cuh"
#include "sm90/decode_line.cuh"
#include "sm90/decode_rows.cuh"

namespace onchip {

class DecodeTeam {
 public:
  ONCHIP_INLINE DecodeTeam(const DecodeParams& params, u32 shared) : params_(params) {
    const int warp = ptx::uniform(threadIdx.x / 32);
    member_ = warp % kTeamWarps;
    in_block_ = warp / kTeamWarps;
    ring_ = shared + in_block_ * (kStages * kStepBytes + kTeamWarps * kShape.parked_bytes());
    const int team = blockIdx.x * (kWarps / kTeamWarps) + in_block_;
    crew_ = params.work.crew_heads.floor(team);
    in_crew_ = params.work.crew_heads.remainder(team);
  }

  ONCHIP_INLINE void run(const Line& line, bool rehearse) {
    const int share = line.share();
    // More than half of a short call would hold up the kernel ahead, and gain nothing.
    to_prefetch_ = rehearse ? lesser(params_.prefetch_steps, (share + 1) / 2) + 1 : kInEarnest;
    const Range own{crew_ * share, lesser(crew_ * share + share, line.length())};
    if (own.size() == 0) return;
    for (auto [index, start] = line.find(own.begin); start < own.end && index < params_.work.sequences.count; ++index) {
      const DecodeSequence sequence = params_.work.at(index);
      const int end = start + sequence.stretch * params_.work.sets;
      if (end > greater(start, own.begin)) {
        params_.work.visit(sequence, start, share, crew_, [&](const DecodePart& part) { stream(sequence, part); });
      }
      if (to_prefetch_ == 0) return;
      start = end;
    }
  }

 private:
  static constexpr int kInEarnest = -1;
  static constexpr int kStepKeys = kTeamWarps * kWarpKeys;
  static constexpr int kStepBytes = kShape.bytes_of(kStepKeys);

  ONCHIP_INLINE Chunk chunk(Cursor<kStages> at, int key) const {
    return Chunk(ring_ + at.stage() * kStepBytes + key / kChunkKeys * kShape.bytes_of(kChunkKeys));
  }

  // The ring drains between parts: the other teams keep the memory busy meanwhile.
  ONCHIP_INLINE void stream(const DecodeSequence& own, const DecodePart& part) {
    const int kv_head = part.set * params_.work.crew_heads.value() + in_crew_;
    const Range keys{own.keys.begin + part.steps.begin * kStepKeys,
                     lesser(own.keys.begin + part.steps.end * kStepKeys, own.keys.end)};
    const auto find = [&](int first_key) {
      const int key = first_key + member_ * kWarpKeys + ptx::lane() % kWarpKeys;
      return CacheSlot::of(params_.pages, own.sequence.index, key, keys);
    };
    CacheSlot slot = find(keys.begin);
    if (to_prefetch_ != kInEarnest) {
#pragma unroll 1
      for (int key = keys.begin; key < keys.end && to_prefetch_ > 0; key += kStepKeys, --to_prefetch_) {
        const CacheSlot next = find(key + kStepKeys);
        // The last step goes out once the kernel ahead is done, and keeps the memory busy while the team plans again.
        if (to_prefetch_ == 1) ptx::wait_for_previous_kernel();
        Chunk::prefetch(params_, slot, kv_head);
        __syncwarp();
        slot = next;
      }
      return;
    }
    DecodeRows rows(params_, own.sequence, kv_head, member_ * kDecodeWarpRows,
                    ring_ + kStages * kStepBytes + member_ * kShape.parked_bytes());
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
        kTeamWarps == 1 ? __syncwarp() : ptx::named_sync<32 * kTeamWarps>(1 + in_block_);
      }
      if (key != keys.begin) {
        if (next < keys.end)
          chunk(filled, member_ * kWarpKeys).load(params_, member_ * kWarpKeys % kChunkKeys, slot, kv_head);
        ptx::commit_copy_group();
        filled.advance();
        slot = find(next += kStepKeys);
      }
      if (key < keys.begin || !rows.exist()) continue;
#pragma unroll 1
      for (int i = 0; i < kStepKeys && key + i < keys.end; i += kChunkKeys) {
        rows.attend(chunk(used, i), key + i);
      }
      used.advance();
    }
    rows.store(part.slot);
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
  // The last block has the least to do, so it lists the parts. The merge reads the lists as soon as it starts.
  const bool lists = blockIdx.x == gridDim.x - 1;
  if (!lists) ptx::let_next_kernel_start();
  DecodeTeam team(params, ptx::shared_address(decode_shared));
  // While the kernel ahead finishes, a rehearsal brings the first keys into L2. What it reads may still change, but it
  // is never trusted and nothing is written.
  __shared__ int scratch[2][kWarps][32];
#pragma unroll 1
  for (int pass = params.follows_forward || params.prefetch_steps == 0; pass < 2; ++pass) {
    if (pass == 1 && !params.follows_forward) {
      ptx::wait_for_previous_kernel();
      ptx::forget_loads();
    }
    const Line line(params.work, scratch[pass]);
    if (pass == 1 && lists) {
      line.write_lists(params.parts.lists);
      __threadfence();
      __syncthreads();
      ptx::let_next_kernel_start();
    }
    team.run(line, pass == 0);
  }
  ptx::wait_for_previous_kernel();  // so that what waits for this kernel has waited for that one
}

}  // namespace onchip
