// Takes a call's results and workspace from PyTorch. Their shapes cost far less to work out here than in Python.
#pragma once

#include "pytorch.hpp"

namespace onchip::python {

class Memory {
 public:
  Memory(Inputs inputs, nb::handle options, int32_t device);

  // Makes each of `out` and `lse` that is True, and puts it into `args`. Returns both, with None for False.
  nb::tuple results(AttentionArgs& args, nb::handle out, nb::handle lse);

  // Likewise for a Gradients. Returns those of q, k, v, the sinks and the bias.
  nb::tuple gradients(BackwardArgs& args, Gradients gradients);

  // An onchip_allocator. The workspace lives as long as this object, and so until the work is queued.
  static void* workspace(void* memory, size_t bytes);

 private:
  // Each makes the tensor that `view` describes, and fills in its address. The last two choose its strides too.
  nb::object new_strided(onchip_tensor& view, nb::handle dtype);
  nb::object new_dense(onchip_tensor& view, nb::handle dtype);
  nb::object new_operand(onchip_tensor& view);

  Inputs inputs_;
  nb::handle heads_first_;
  Allocator allocator_;
  nb::object workspace_;
};

}  // namespace onchip::python
