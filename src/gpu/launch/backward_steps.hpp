// The launches around a backward kernel of either architecture, and the parts of the workspace that they share with it.
#pragma once

#include "gpu/launch/families.hpp"
#include "gpu/launch/masks.hpp"
#include "gpu/plan/backward_plan.hpp"

namespace onchip::cuda {

inline constexpr int kVectorWidth = 8;

PreprocessConfig preprocess_config(const Backward& problem, const Arch& arch);

// Refuses more CTAs than a launch takes.
int blocks_for(i64 items, int per_block);

RowOrder row_order(const Attention& problem, int tokens_per_group, int heads, int band);

class BackwardSteps {
 protected:
  BackwardSteps(const Backward& problem, const plan::BackwardFrame& frame, const Queue& queue)
      : problem_(problem),
        forward_(problem.forward),
        frame_(frame),
        queue_(queue),
        masks_(forward_, frame.masks, queue) {}

  [[nodiscard]] Kernel kernel(const KernelConfig& config) const;
  [[nodiscard]] Divisor group_heads() const { return Divisor(max(forward_.heads / max(forward_.kv_heads, 1), 1)); }

  // [batch, head, token], so that a block's rows lie together.
  [[nodiscard]] View delta() const;
  [[nodiscard]] RowSoftmax* softmaxes() const { return in_workspace<RowSoftmax>(queue_, frame_.softmaxes_at); }
  [[nodiscard]] KeyCentres centres() const;

  // Where the main kernel writes dK or dV.
  [[nodiscard]] View key_gradient(const View& result, size_t parts_at, int dim) const;

  // These three can still refuse the call, so they come before any launch. The second leaves out dQ.
  [[nodiscard]] PreprocessParams preprocess_params() const;
  [[nodiscard]] PostprocessParams postprocess_params(int width) const;
  [[nodiscard]] PostprocessParams bias_postprocess_params() const;

  void launch_preprocess(PreprocessParams params) const;
  void launch_postprocess(const PostprocessParams& job, const PostprocessConfig& config) const;

  // `params` says where the operands and the masks are, and this adds the rest.
  template <typename Params>
  void launch_bias_gradient(const KernelConfig& config, int threads, Params params) const {
    const MaskLayout sides = plan::own_sides(problem_.d_bias, forward_);
    const bool whole = frame_.bias_work.parts() == 1;
    params.work = frame_.bias_work;
    params.visibility = forward_.visibility;
    params.group_heads = group_heads();
    params.delta = delta();
    params.result =
        whole ? problem_.d_bias : broadcast_view(in_workspace<float>(queue_, frame_.d_bias_parts_at), kFloat32, sides);
    params.softmaxes = softmaxes();
    params.part_stride = sides.elements();
    params.aligned = plan::has_aligned_rows(params.result, sides.keys, kVectorWidth);
    params.accumulate = problem_.accumulate && whole;
    params.score = plan::score_params(forward_);
    params.dropout = plan::dropout_params(forward_);
    launch(kernel(config), min(params.work.tiles, queue_.machine.sms), threads, &params, queue_.stream);
  }

  const Backward& problem_;
  const Attention& forward_;
  const plan::BackwardFrame& frame_;
  const Queue& queue_;
  const Masks masks_;

 private:
  [[nodiscard]] PreprocessParams::Centres centres_job() const;
  [[nodiscard]] RowSoftmaxParams softmax_params() const;
  [[nodiscard]] PostprocessParams::Splits splits_job(const View& result, size_t parts_at, int dim, int width) const;
};

KernelFamily sm80_backward_family(const Backward& problem, const Arch& arch);
void launch_sm80_backward(const Backward& problem, const plan::Sm80BackwardPlan& plan, const Queue& queue);

}  // namespace onchip::cuda
