// What runs ahead of an attention kernel that has a mask or a bias.
#pragma once

#include "gpu/jit/kernel_table.hpp"
#include "gpu/launch/arguments.hpp"
#include "gpu/plan/mask_plan.hpp"

namespace onchip::cuda {

// Each method does nothing about a mask or a bias that the call lacks. Those that launch need a DeviceScope.
class Masks {
 public:
  enum class Pass : uint8_t { kForward, kBackward };

  Masks(const Attention& problem, const plan::MaskSpace& space, const Queue& queue)
      : problem_(problem), space_(space), queue_(queue) {}

  // Adds the kernels that such calls can need, at any length and alignment.
  static void extend(KernelFamily& family, const Attention& problem, Pass pass);

  // Prepares a dense mask, copies a bias that cannot be read where it lies, and finds the keys that hold NaN or
  // infinity.
  void stage() const;

  // These two come after stage(). Each overwrites the lists of the one before.
  [[nodiscard]] BlockLists list_blocks(const ForwardWork& work) const;
  [[nodiscard]] BlockLists list_blocks(const BackwardWork& work) const;

  // `box` gives the tokens and heads in one tile of the bias.
  [[nodiscard]] MaskParams params(Box box, const BlockLists& lists = {}) const;
  [[nodiscard]] sm80::MaskParams sm80_params(const BlockLists& lists = {}) const;

  [[nodiscard]] PreparedMask mask() const;

 private:
  [[nodiscard]] SpoiltKeys spoilt_keys() const;
  [[nodiscard]] AlignedBias aligned_bias() const;
  void screen_keys() const;
  [[nodiscard]] View bias_copy(int columns) const;

  template <typename Work>
  BlockLists list(const Work& work, Pass pass, bool looks_across) const;

  const Attention& problem_;
  const plan::MaskSpace& space_;
  const Queue& queue_;
};

// A contiguous tensor with these sides, broadcast along those of length 1.
View broadcast_view(void* data, int dtype, const MaskLayout& sides);

}  // namespace onchip::cuda
