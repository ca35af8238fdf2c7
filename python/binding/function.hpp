// Reads a traced function, an onchip._arguments.Form.
#pragma once

#include <vector>

#include "fields.hpp"

namespace onchip::python {

// An onchip_function and the arrays that it points to. The Form keeps the tensors' memory alive.
class OwnedFunction {
 public:
  explicit OwnedFunction(nb::handle form);
  OwnedFunction(const OwnedFunction&) = delete;
  OwnedFunction& operator=(const OwnedFunction&) = delete;

  [[nodiscard]] const onchip_function& get() const { return function_; }

 private:
  std::vector<onchip_node> nodes_;
  std::vector<int64_t> integers_;
  std::vector<float> reals_;
  std::vector<onchip_tensor> tensors_;
  FunctionArgs function_;
};

// Each may be None, and so may the list.
std::vector<onchip_tensor> read_tensors(nb::handle list, const char* name);

}  // namespace onchip::python
