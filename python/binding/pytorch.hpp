// What each call asks of PyTorch, through the functions that onchip._torch.internals has found.
#pragma once

#include "fields.hpp"

namespace onchip::python {

// The values are those of onchip._torch.routing.
enum class Way { kDirect, kAutograd, kDispatcher };

// The cheapest way for an eager call on these tensors, of which all but the first may be None.
Way route(const nb::tuple& tensors);

// Null for the CPU, for which it does not import PyTorch.
void* current_stream(int32_t device);

// Makes tensors on `device`, which is that of the tensor `like`. Until it makes one, it does not import PyTorch.
class Allocator {
 public:
  Allocator(nb::handle like, int32_t device) : like_(like), device_(device) {}

  // With the shape and strides of `view`.
  nb::object new_tensor(const onchip_tensor& view, nb::handle dtype);

 private:
  nb::handle like_;
  int32_t device_;
  nb::object quick_;  // null until it has been looked for
};

// An attribute of the module `torch`.
nb::object pytorch(Key name);

}  // namespace onchip::python
