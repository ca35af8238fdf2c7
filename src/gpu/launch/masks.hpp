// What runs ahead of an attention kernel that has a mask, a bias or functions.
#pragma once

#include "gpu/function/numbers.hpp"
#include "gpu/jit/kernel_table.hpp"
#include "gpu/launch/arguments.hpp"
#include "gpu/plan/mask_plan.hpp"

namespace onchip::cuda {

// Each method does nothing about a mask or a bias that the call lacks. Those that launch need a DeviceScope.
class Masks {
 public:
  enum class Pass : uint8_t { kForward, kBackward };

  Masks(const Attention& problem, const Sequences& sequences, const plan::MaskSpace& space, const Queue& queue)
      : problem_(problem), sequences_(sequences), space_(space), queue_(queue) {}

  // Adds the kernels that such calls can need, at any length and alignment.
  static void extend(KernelFamily& family, const Attention& problem, Pass pass);

  // Prepares a dense mask, copies a bias that cannot be read where it lies, summarises a mask function's tensors, and
  // finds the keys that hold NaN or infinity.
  void stage() const;

  // These two come after stage(). Each overwrites the lists of the one before.
  [[nodiscard]] BlockLists list_blocks(const ForwardWork& work) const;
  [[nodiscard]] BlockLists list_blocks(const BackwardWork& work) const;

  // `box` gives the tokens and heads in one tile of the bias.
  [[nodiscard]] MaskParams params(Box box, const BlockLists& lists = {}) const;
  [[nodiscard]] sm80::MaskParams sm80_params(const BlockLists& lists = {}) const;

  [[nodiscard]] PreparedMask mask() const;

  // What follows the parameters of a kernel that runs the call's functions.
  [[nodiscard]] std::vector<std::byte> values() const;

 private:
  [[nodiscard]] std::vector<std::byte> values_of(const function::Functions& functions) const;
  [[nodiscard]] std::vector<Interval*> summaries() const;
  void summarise() const;
  [[nodiscard]] SpoiltKeys spoilt_keys() const;
  [[nodiscard]] AlignedBias aligned_bias() const;
  void screen_keys() const;
  [[nodiscard]] View bias_copy(int columns) const;

  template <typename Work>
  BlockLists list(const Work& work, Pass pass, bool sorts) const;

  const Attention& problem_;
  const Sequences& sequences_;
  const plan::MaskSpace& space_;
  const Queue& queue_;
};

// A contiguous tensor with these sides, broadcast along those of length 1.
View broadcast_view(void* data, int dtype, const MaskLayout& sides);

}  // namespace onchip::cuda
