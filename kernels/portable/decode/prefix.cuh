// Finds groups of sequences that begin with the same pages, and lays them out as a batch for the forward kernel. Each
// CTA takes one sequence.
#pragma once

#include "portable/decode/params.h"
#include "ptx/control.cuh"

namespace onchip {

inline constexpr PrefixConfig kConfig = ONCHIP_CONFIG;
inline constexpr int kNoGroup = 1 << 30;
inline constexpr int kProbes = 12;

// Whole pages that all of a sequence's queries see.
ONCHIP_INLINE int shareable_pages(const PrefixParams& params, int index) {
  const Lengths lengths = params.work.sequences.at(index).lengths;
  return params.work.takes(lengths) ? params.pages.size.floor(max(lengths.keys - lengths.queries, 0)) : 0;
}

// Pages are probed at depths that double. A group is the deepest probe that a sequence has in common with any other,
// and the first sequence that has it, its leader. The pages are then compared with the leader's one by one.
ONCHIP_INLINE void find_group(const PrefixParams& params, int own) {
  __shared__ int best, common;
  const Pages& pages = params.pages;
  const int own_pages = shareable_pages(params, own);
  const int least = pages.size.ceil(PrefixParams::kLeastKeys);
  if (threadIdx.x == 0) best = -1, common = own_pages;
  __syncthreads();
  for (int other = threadIdx.x; other < params.work.sequences.count; other += PrefixParams::kThreads) {
    const int both = other == own ? 0 : min(own_pages, shareable_pages(params, other));
    int deepest = -1;
#pragma unroll
    for (int probe = 0; probe < kProbes; ++probe) {
      const int last = (least << probe) - 1;
      const bool within = last < both;
      if ((within ? pages.entry(own, last) : 0) == (within ? pages.entry(other, last) : 1)) deepest = probe;
    }
    if (deepest >= 0) atomicMax(&best, (deepest + 1) * PrefixParams::kMaxSequences - 1 - min(own, other));
  }
  __syncthreads();
  if (best >= 0) {
    const int leader = ~best & PrefixParams::kMaxSequences - 1;
    const int both = min(own_pages, shareable_pages(params, leader));
    int differs = both;
#pragma unroll 8
    for (int i = threadIdx.x; i < both; i += PrefixParams::kThreads) {
      // A bad page is left to the decode kernel, which reports it.
      const int page = pages.entry(own, i);
      if (page != pages.entry(leader, i) || pages.checked(page) < 0) differs = min(differs, i);
    }
    differs = __reduce_min_sync(ptx::kAllLanes, differs);
    if (ptx::lane() == 0) atomicMin(&common, differs);
  }
  __syncthreads();
  if (threadIdx.x == 0) params.matches[own] = {best >= 0 && common >= least ? best : kNoGroup, common};
}

// Counts the sequences, and their queries, that stand in some relation to this one.
struct Tally {
  int sequences, tokens;

  ONCHIP_INLINE void count(bool related, int queries) {
    const int more = __popc(__ballot_sync(ptx::kAllLanes, related));
    const int more_tokens = __reduce_add_sync(ptx::kAllLanes, related ? queries : 0);
    if (ptx::lane() == 0) atomicAdd(&sequences, more), atomicAdd(&tokens, more_tokens);
  }
};

ONCHIP_INLINE void copy_queries(const PrefixParams& params, const Sequence& sequence, int first_token) {
  const int pieces = params.head_dim / 8;
  for (int i = threadIdx.x; i < sequence.lengths.queries * params.heads * pieces; i += PrefixParams::kThreads) {
    const int row = quotient(i, pieces), token = quotient(row, params.heads);
    const auto piece = [&](const View& view, int origin) {
      u16* start = view.as<u16>() + view.offset(origin, token, row - token * params.heads);
      return reinterpret_cast<uint4*>(start) + (i - row * pieces);
    };
    *piece(params.gathered, first_token) = *piece(params.q, sequence.q_origin);
  }
}

// Sequences are ranked by group. The place of a group's first holds all its queries, and the other places are empty.
ONCHIP_INLINE void lay_out_group(const PrefixParams& params, int own) {
  __shared__ Tally before, members, earlier_members;
  __shared__ int common;
  const Sequences& sequences = params.work.sequences;
  const PrefixParams::Match match = params.matches[own];
  if (threadIdx.x == 0) before = members = earlier_members = {}, common = match.pages;
  __syncthreads();
  for (int other = threadIdx.x; other - ptx::lane() < sequences.count; other += PrefixParams::kThreads) {
    const bool exists = other < sequences.count;
    const PrefixParams::Match others = exists ? params.matches[other] : PrefixParams::Match{kNoGroup + 1, 0};
    const int queries = exists ? sequences.at(other).lengths.queries : 0;
    const int tokens = others.group < kNoGroup ? queries : 0;
    const bool member = others.group == match.group;
    before.count(others.group < match.group, tokens);
    members.count(member, tokens);
    earlier_members.count(member && other < own, tokens);
    if (member && others.pages < match.pages) atomicMin(&common, others.pages);
  }
  __syncthreads();
  const int end = before.tokens + members.tokens;
  const bool shares = match.group != kNoGroup && members.sequences > 1 && end <= params.gathered_tokens;
  const SharedPrefix prefix{shares ? common * params.pages.size.value() : 0, before.tokens + earlier_members.tokens};
  if (threadIdx.x == 0) {
    const int rank = before.sequences + earlier_members.sequences;
    params.prefixes[own] = prefix;
    params.starts[rank] = earlier_members.sequences == 0 ? before.tokens : end;
    if (rank == sequences.count - 1) params.starts[sequences.count] = end;
    params.lengths[rank] = prefix.keys;
    params.table_rows[rank] = own;
  }
  if (shares) copy_queries(params, sequences.at(own), prefix.first_token);
}

extern "C" __global__ void __launch_bounds__(PrefixParams::kThreads)
    onchip_prefix(const __grid_constant__ PrefixParams params) {
  ptx::let_next_kernel_start();
  ptx::wait_for_previous_kernel();
  kConfig.lays_out ? lay_out_group(params, blockIdx.x) : find_group(params, blockIdx.x);
}

}  // namespace onchip
