// The backward kernel's loads: K once a tile; Q, dO, any bias and the facts of their rows once a step; V either way.
// The whole CTA calls each method.
#pragma once

#include "sm80/backward/shared.cuh"

namespace onchip::sm80 {

class BackwardLoader {
 public:
  ONCHIP_INLINE BackwardLoader(BackwardShared& shared, const BackwardParams& params, const KeyTile& tile)
      : shared_(shared), params_(params), tile_(tile) {}

  ONCHIP_INLINE void load_keys() const {
    if constexpr (kIndexed) {
      if (threadIdx.x < kKeys) {
        const int key = params_.lists.at(tile_.sequence, tile_.token, tile_.kv_head, tile_.first_key + threadIdx.x);
        const Range seen = params_.work.visibility.keys_of(tile_.token, tile_.sequence.lengths);
        shared_.listed[threadIdx.x] = seen.contains(key) ? key : -1;
      }
      __syncthreads();
    }
    load_keys<kConfig.head_dim>(shared_.k, params_.k);
    if constexpr (!kReloadsValues) load_values();
  }

  ONCHIP_INLINE void load_values() const { load_keys<kConfig.v_dim>(shared_.v, params_.v); }

  ONCHIP_INLINE void load_rows(const Step& step, int stage) const {
    load_rows<kConfig.head_dim>(shared_.q[stage], step.q, params_.q, step);
    load_rows<kConfig.v_dim>(shared_.d_out[stage], step.d_out, params_.d_out, step);
    if constexpr (kBiased) {
      load_bias<kThreads>(shared_.bias[stage], params_.masks.bias, tile_.sequence.index, tile_.first_key,
                          [&](int index) { return step.row(params_.work, tile_, index); });
    }
  }

  // A thread holds one row's facts until the step before is done with theirs.
  ONCHIP_INLINE void fetch_facts(const Step& step) {
    const int index = ptx::thread_here();
    const bool exists = index < kRows && step.rows(params_.work, tile_).contains(index);
    const i64 at = step.facts_at + (kIndexed ? index * params_.delta.head_stride : index);
    softmax_ = exists ? params_.softmaxes[at] : RowSoftmax::hidden();
    delta_ = exists ? params_.delta.as<const float>()[at] : 0;
  }

  // After this, all that the step reads is in shared memory. Returns whether any row has a RowSoftmax::max.
  ONCHIP_INLINE bool wait(const Step& step, int stage) const {
    if (const int index = ptx::thread_here(); index < kRows) {
      shared_.softmaxes[index] = softmax_;
      shared_.deltas[index] = softmax_.has_keys() ? delta_ : 0;
      if constexpr (kScore.dropout) {
        const Row row = step.row(params_.work, tile_, index);
        const u64 head_key = dropout_head_key(params_.dropout.current_seed(), tile_.sequence.index, row.head);
        shared_.dropout[index] = dropout_row(head_key, row.token);
      }
    }
    ptx::wait_for_copies();
    if (!__syncthreads_or(softmax_.max != 0)) return false;
    const auto is_spoilt = [&](int row) { return shared_.softmaxes[row].is_spoilt(); };
    shared_.q[stage].clear_rows<kThreads>(is_spoilt);
    shared_.d_out[stage].clear_rows<kThreads>(is_spoilt);
    __syncthreads();
    return true;
  }

 private:
  template <int kDim, typename To>
  ONCHIP_INLINE void load_keys(To& to, const View& view) const {
    const Sequence& sequence = tile_.sequence;
    const u16* const start = view.as<const u16>() + view.offset(sequence.kv_origin, 0, tile_.kv_head);
    const SpoiltKeys& spoilt = params_.masks.spoilt;
    const u32* const screened = spoilt.of<kMaskFunction>(sequence, tile_.kv_head);
    const int first_key = tile_.first_key, first_seen = params_.work.visibility.first_seen(sequence.lengths);
    to.template load<kThreads, kDim>([&](int row) {
      const int key = kIndexed ? shared_.listed[row] : first_key + row;
      const bool is_spoilt = (kScore.mask || kBiased) && spoilt.has(screened, key);
      return SourceRow{start + key * view.token_stride, key >= first_seen && !is_spoilt};
    });
  }

  template <int kDim, typename To>
  ONCHIP_INLINE void load_rows(To& to, const u16* first, const View& view, const Step& step) const {
    to.template load<kThreads, kDim>(first, kIndexed ? view.head_stride : view.token_stride,
                                     step.rows(params_.work, tile_));
  }

  BackwardShared& shared_;
  const BackwardParams& params_;
  const KeyTile& tile_;
  RowSoftmax softmax_;
  float delta_;
};

}  // namespace onchip::sm80
