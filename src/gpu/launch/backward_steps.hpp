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

// The loads of the score function whose tensors get gradients.
std::vector<function::TensorLoad> learned_loads(const Backward& problem);

// `config` is that for a bias. This adds the kernels for the gradients of captured tensors.
template <typename Config>
void extend_for_captured(KernelFamily& family, const Backward& problem, Config config) {
  if (!problem.d_score_tensors.empty()) family.emplace_back(FinishCapturedConfig{});
  for (const function::TensorLoad& learned : learned_loads(problem)) {
    config.load = learned.load;
    family.emplace_back(config);
  }
}

class BackwardSteps {
 protected:
  BackwardSteps(const Backward& problem, const plan::BackwardFrame& frame, const Queue& queue)
      : problem_(problem),
        forward_(problem.forward),
        frame_(frame),
        queue_(queue),
        masks_(forward_, frame.work.grid.sequences, frame.masks, queue),
        values_(masks_.values()) {}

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

  // For the bias and the captured tensors. operands() says where those and the masks are, and this adds the rest.
  template <typename Config, typename Operands>
  void launch_learned_gradients(Config config, int threads, Operands operands) const {
    const std::vector<function::TensorLoad> loads =
        frame_.blocks > 0 && forward_.q_tokens > 0 ? learned_loads(problem_) : std::vector<function::TensorLoad>{};
    if (frame_.bias_work.tiles == 0 && loads.empty()) return finish_captured();
    auto params = operands();
    params.sequences = plan::sequences_of(forward_);
    params.heads = forward_.heads;
    params.visibility = forward_.visibility;
    params.group_heads = group_heads();
    params.delta = by_origin(delta(), forward_);
    params.softmaxes = softmaxes();
    params.score = plan::score_params(forward_);
    params.dropout = plan::dropout_params(forward_);
    if (frame_.bias_work.tiles > 0) {
      aim_at_bias(params);
      launch(kernel(config), min(params.work.tiles, queue_.machine.sms), threads, params, values_, queue_.stream);
    }
    for (const auto pass : {CapturedSums::kAddFloats, CapturedSums::kFindLargest, CapturedSums::kAddIntegers}) {
      if (forward_.deterministic == (pass == CapturedSums::kAddFloats)) continue;
      for (const auto& [slot, load] : loads) {
        config.load = load;
        params.captured = captured_sums(slot, pass);
        launch(kernel(config), queue_.machine.sms, threads, params, values_, queue_.stream);
      }
    }
    finish_captured();
  }

  const Backward& problem_;
  const Attention& forward_;
  const plan::BackwardFrame& frame_;
  const Queue& queue_;
  const Masks masks_;
  const std::vector<std::byte> values_;

 private:
  template <typename Params>
  void aim_at_bias(Params& params) const {
    const MaskLayout sides = plan::own_sides(problem_.d_bias, forward_);
    const bool whole = frame_.bias_work.parts() == 1;
    params.work = frame_.bias_work;
    params.result =
        whole ? problem_.d_bias : broadcast_view(in_workspace<float>(queue_, frame_.d_bias_parts_at), kFloat32, sides);
    params.part_stride = sides.elements();
    params.aligned = plan::has_aligned_rows(params.result, sides.keys, kVectorWidth);
    params.accumulate = problem_.accumulate && whole;
  }

  [[nodiscard]] CapturedSums captured_sums(int slot, CapturedSums::Pass pass) const;
  void finish_captured() const;
  [[nodiscard]] PreprocessParams::Centres centres_job() const;
  [[nodiscard]] RowSoftmaxParams softmax_params() const;
  [[nodiscard]] PostprocessParams::Splits splits_job(const View& result, size_t parts_at, int dim, int width) const;
};

KernelFamily sm80_backward_family(const Backward& problem, const Arch& arch);
void launch_sm80_backward(const Backward& problem, const plan::Sm80BackwardPlan& plan, const Queue& queue);

}  // namespace onchip::cuda
