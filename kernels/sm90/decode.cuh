// The decode kernel. Teams of one to four warps work alone, each streaming its keys through a ring of its own, and
// leave partial results for decode_merge.
#pragma once

#include "sm90/decode_rows.cuh"

namespace onchip {

// Every block adds up the batch's lengths for itself, which costs less than a kernel that did it once.
class Line {
 public:
  struct Place {
    int sequence, start;
  };

  // The whole block calls this. Each thread measures some neighbouring sequences.
  ONCHIP_INLINE Line(const DecodeWork& work, int (&ends_in_warp)[kWarps][32])
      : each_(ceil_div<u32>(work.sequences.count, 32 * kWarps)) {
    const int first = threadIdx.x * each_;
    int own = 0;
#pragma unroll 1
    for (int i = first; i < lesser(first + each_, work.sequences.count); ++i) own += work.at(i).stretch * work.sets;
    ends_in_warp[threadIdx.x / 32][ptx::lane()] = ptx::running_sum(own);
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      ends_[warp] = length_ + ends_in_warp[warp][ptx::lane()];
      length_ += ends_in_warp[warp][31];
    }
  }

  ONCHIP_INLINE int length() const { return length_; }

  // A sequence that starts at this point or shortly before.
  ONCHIP_INLINE Place find(int point) const {
    int threads = 0, start = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      if (ends_[warp] <= point) ++threads, start = ends_[warp];
    }
    return {__reduce_add_sync(ptx::kAllLanes, threads) * each_, __reduce_max_sync(ptx::kAllLanes, start)};
  }

 private:
  int each_;
  int ends_[kWarps];
  int length_ = 0;
};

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
    to_prefetch_ = rehearse ? params_.prefetch_steps : kInEarnest;
    const int share = params_.work.crews.ceil(line.length());
    const Range own{crew_ * share, lesser(crew_ * share + share, line.length())};
    if (own.size() == 0) return;
    for (auto [index, start] = line.find(own.begin); start < own.end && index < params_.work.sequences.count; ++index) {
      const DecodeSequence sequence = params_.work.at(index);
      const int end = start + sequence.stretch * params_.work.sets;
      if (end > greater(start, own.begin)) take(sequence, start, share);
      if (to_prefetch_ == 0) return;
      start = end;
    }
  }

 private:
  static constexpr int kInEarnest = -1;
  static constexpr int kStepKeys = kTeamWarps * kWarpKeys;
  static constexpr int kStepBytes = kTeamWarps * kShape.chunk_bytes();

  ONCHIP_INLINE void take(const DecodeSequence& sequence, int start, int share) {
    const auto list = [&](int index, PartList parts) {
      if (to_prefetch_ == kInEarnest && in_crew_ == 0 && member_ == 0 && ptx::lane() == 0)
        params_.parts.lists[index] = parts;
    };
    params_.work.visit(sequence, start, crew_, share, list, [&](const DecodePart& part) { stream(sequence, part); });
  }

  ONCHIP_INLINE Chunk chunk(int stage, int member) const {
    return Chunk(ring_ + stage * kStepBytes + member * kShape.chunk_bytes());
  }

  // The ring drains between parts: the other teams keep the memory busy meanwhile.
  ONCHIP_INLINE void stream(const DecodeSequence& own, const DecodePart& part) {
    constexpr int kAhead = (kStages - 1) * kStepKeys;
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
        Chunk::prefetch(params_, slot, kv_head);
        __syncwarp();
        slot = next;
      }
      return;
    }
    DecodeRows rows(params_, own.sequence, kv_head, member_ * kDecodeWarpRows,
                    ring_ + kStages * kStepBytes + member_ * kShape.parked_bytes());
    int stage = 0;
#pragma unroll 1
    for (int key = keys.begin - kAhead; key < keys.end; key += kStepKeys) {
      // The whole team arrives and waits: this step's keys are in, and the last step's stage is free.
      ptx::wait_for_copy_groups<kStages - 2>();
      kTeamWarps == 1 ? __syncwarp() : ptx::named_sync<32 * kTeamWarps>(1 + in_block_);
      if (key + kAhead < keys.end) {
        chunk(stage, member_).load(params_, slot, kv_head);
        slot = find(key + kAhead + kStepKeys);
      }
      ptx::commit_copy_group();
      stage = stage + 1 == kStages ? 0 : stage + 1;
      if (key < keys.begin || !rows.exist()) continue;
#pragma unroll 1
      for (int i = 0; i < kTeamWarps && key + i * kWarpKeys < keys.end; ++i) {
        rows.attend(chunk(stage, i), key + i * kWarpKeys);
      }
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
  ptx::let_next_kernel_start();
  DecodeTeam team(params, ptx::shared_address(decode_shared));
  // While the kernel ahead finishes, a rehearsal brings the first keys into L2. What it reads may still change, but it
  // is never trusted and nothing is written.
  __shared__ int scratch[2][kWarps][32];
#pragma unroll 1
  for (int pass = params.follows_forward || params.prefetch_steps == 0; pass < 2; ++pass) {
    if (pass == 1 && !params.follows_forward) ptx::wait_for_previous_kernel();
    team.run(Line(params.work, scratch[pass]), pass == 0);
  }
  ptx::wait_for_previous_kernel();  // so that what waits for this kernel has waited for that one
}

}  // namespace onchip
