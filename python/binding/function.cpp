#include "function.hpp"

#include <cstring>

namespace onchip::python {
namespace {

template <typename Number>
std::vector<Number> read_numbers(nb::handle list) {
  std::vector<Number> numbers;
  for (const nb::handle number : list) numbers.push_back(nb::cast<Number>(number));
  return numbers;
}

}  // namespace

OwnedFunction::OwnedFunction(nb::handle form) {
  const auto tuple = nb::cast<nb::tuple>(form);
  const Fields<"Form"> fields(tuple);
  const std::vector<int32_t> words = read_numbers<int32_t>(fields.get<"nodes">());
  nodes_.resize(words.size() * sizeof(int32_t) / sizeof(onchip_node));
  if (!nodes_.empty()) std::memcpy(nodes_.data(), words.data(), nodes_.size() * sizeof(onchip_node));
  integers_ = read_numbers<int64_t>(fields.get<"integers">());
  for (const double real : read_numbers<double>(fields.get<"reals">())) reals_.push_back(static_cast<float>(real));
  tensors_ = read_tensors(fields.get<"tensors">(), "a captured tensor");

  function_.nodes = nodes_.data();
  function_.node_count = static_cast<int32_t>(nodes_.size());
  function_.integers = integers_.data();
  function_.integer_count = static_cast<int32_t>(integers_.size());
  function_.reals = reals_.data();
  function_.real_count = static_cast<int32_t>(reals_.size());
  function_.tensors = tensors_.data();
  function_.tensor_count = static_cast<int32_t>(tensors_.size());
}

std::vector<onchip_tensor> read_tensors(nb::handle list, const char* name) {
  std::vector<onchip_tensor> tensors;
  if (list.is_none()) return tensors;
  for (const nb::handle tensor : list) tensors.push_back(read_tensor(tensor, name));
  return tensors;
}

}  // namespace onchip::python
