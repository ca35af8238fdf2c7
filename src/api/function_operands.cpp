#include "api/function_operands.hpp"

#include <algorithm>

#include "api/struct_size.hpp"

namespace onchip::api {
namespace {

constexpr Types kLoadable{kAnyFloat.bits | kOnlyInt32.bits | kOnlyInt64.bits | kOnlyBool.bits};

struct FunctionKind {
  const char* name;
  const char* nodes;
  const char* tensors;
  int result;
};
constexpr FunctionKind kScoreFunction{"score_mod", "score_mod->nodes", "score_mod->tensors", ONCHIP_VALUE_REAL};
constexpr FunctionKind kMaskFunction{"mask_mod", "mask_mod->nodes", "mask_mod->tensors", ONCHIP_VALUE_BOOL};

bool is_among(int type, unsigned types) {
  return type >= ONCHIP_VALUE_BOOL && type <= ONCHIP_VALUE_REAL && (types >> type & 1U) != 0;
}

std::string type_names(unsigned types) {
  constexpr const char* kNames[] = {"bool", "integer", "real"};
  std::string names;
  for (int type = ONCHIP_VALUE_BOOL; type <= ONCHIP_VALUE_REAL; ++type) {
    if (is_among(type, types)) names.append(names.empty() ? "" : " or ").append(kNames[type - ONCHIP_VALUE_BOOL]);
  }
  return names;
}

std::string type_name(int type) { return is_among(type, ~0U) ? type_names(1U << type) : std::to_string(type); }

size_t check_array(const FunctionKind& kind, const char* element, const void* data, int count, int least, int most) {
  if (count < least || count > most) {
    refuse({kind.name, "->", element, "_count is ", count, "; it must be from ", least, " to ", most});
  }
  if (count > 0 && data == nullptr) refuse({kind.name, "->", element, "s is null, but its count is ", count});
  return count;
}

Shape own_shape(Name name, const onchip_tensor& tensor, const char* reason) {
  if (tensor.rank < 0 || tensor.rank > ONCHIP_MAX_RANK) {
    refuse({name, " has rank ", tensor.rank, "; it must be from 0 to ", ONCHIP_MAX_RANK});
  }
  if (std::ranges::any_of(sizes_of(tensor), [](int64_t size) { return size < 0 || size > int64_t{1} << 54; })) {
    refuse({name, " has shape ", sizes_of(tensor), "; each side must be from 0 to 2^54"});
  }
  Shape shape{tensor.rank, {}, {kBatch, kToken, kHead, kDim}, reason};
  std::ranges::copy(sizes_of(tensor), shape.sizes.begin());
  return shape;
}

void check_slot(Name name, const onchip_node& node, const onchip_function& function) {
  const auto check_below = [&](int count, const char* array) {
    if (node.slot < 0 || node.slot >= count) refuse({name, " has slot ", node.slot, ", but there are ", count, array});
  };
  if (node.op == ONCHIP_OP_LOAD) return check_below(function.tensor_count, " tensors");
  if (node.op == ONCHIP_OP_NUMBER && node.type == ONCHIP_VALUE_REAL) return check_below(function.real_count, " reals");
  if (node.op == ONCHIP_OP_NUMBER) return check_below(function.integer_count, " integers");
  if (node.slot != 0) refuse({name, " has slot ", node.slot, "; it must be 0, except in a number or a load"});
}

// The earlier operands have been checked.
unsigned accepted_types(const Function& function, const onchip_node& node, int operand) {
  if (node.op == ONCHIP_OP_LOAD) return kIntegers;
  if (node.op == ONCHIP_OP_CAST) return ~(1U << node.type);
  if (node.op == ONCHIP_OP_WHERE && operand == 0) return kBools;
  if (is_comparison(node.op)) return operand == 0 ? kIntegers | kReals : 1U << function.nodes[node.operands[0]].type;
  return 1U << node.type;
}

void check_operands(Name name, const Function& function, const onchip_node& node) {
  const char* op = signature_of(node.op)->name;
  const auto count = std::ssize(function.operands_of(node));
  for (int operand = 0; operand < ONCHIP_MAX_RANK; ++operand) {
    const int place = node.operands[operand];
    if (operand >= count) {
      if (place != 0) refuse({name, " (", op, ") takes ", count, " operands, so operand ", operand, " must be 0"});
      continue;
    }
    if (place < 0 || place >= name.index) {
      refuse({name, " (", op, ") has node ", place, " as operand ", operand, "; it must be an earlier node"});
    }
    const int type = function.nodes[place].type;
    if (const unsigned types = accepted_types(function, node, operand); !is_among(type, types)) {
      refuse({name, " (", op, ") has operand ", operand, " of type ", type_name(type), "; it must be ",
              type_names(types)});
    }
  }
}

void check_node(const FunctionKind& kind, const onchip_function& given, const Function& function, int place) {
  const Name name{kind.nodes, place};
  const onchip_node& node = function.nodes[place];
  const Signature* signature = signature_of(node.op);
  if (signature == nullptr) refuse({name, " has op ", node.op, "; it must be an onchip_op"});
  if (node.op == ONCHIP_OP_SCORE && kind.result == ONCHIP_VALUE_BOOL) {
    refuse({name, " is the score, which a mask function cannot use"});
  }
  check_slot(name, node, given);
  const bool is_load = node.op == ONCHIP_OP_LOAD;
  const unsigned types = is_load ? 1U << loaded_type(function.tensors[node.slot].dtype) : signature->types;
  if (!is_among(node.type, types)) {
    refuse({name, " (", signature->name, ") has type ", type_name(node.type), "; it must be ", type_names(types)});
  }
  check_operands(name, function, node);
}

Function add_function(const FunctionKind& kind, const onchip_function* given, Operands& operands) {
  const Arguments args(kind.name, given, "onchip_function_init");
  check_array(kind, "integer", args->integers, args->integer_count, 0, ONCHIP_MAX_FUNCTION_NODES);
  check_array(kind, "real", args->reals, args->real_count, 0, ONCHIP_MAX_FUNCTION_NODES);
  const size_t nodes = check_array(kind, "node", args->nodes, args->node_count, 1, ONCHIP_MAX_FUNCTION_NODES);
  const size_t tensors = check_array(kind, "tensor", args->tensors, args->tensor_count, 0, ONCHIP_MAX_FUNCTION_TENSORS);
  const Function function{{args->nodes, nodes}, args->integers, args->reals, {args->tensors, tensors}};
  for (int slot = 0; slot < args->tensor_count; ++slot) {
    const Name name{kind.tensors, slot};
    operands.add(name, function.tensors[slot], kLoadable, own_shape(name, function.tensors[slot], ""));
  }
  for (int place = 0; place < function.size(); ++place) check_node(kind, *args, function, place);
  if (const int type = function.nodes.back().type; type != kind.result) {
    refuse({kind.name, " ends in a node of type ", type_name(type), "; its result must be ", type_name(kind.result)});
  }
  return function;
}

}  // namespace

Function add_score_function(const onchip_function* given, Operands& operands) {
  return add_function(kScoreFunction, given, operands);
}

Function add_mask_function(const onchip_function* given, Operands& operands) {
  return add_function(kMaskFunction, given, operands);
}

void add_functions(const onchip_attention_args& args, Operands& operands, Attention& problem) {
  const char* name = args.score_mod != nullptr ? "score_mod" : "mask_mod";
  if (is_given(args.indices)) refuse({"indices is given with ", name, "; sparse attention takes no ", name});
  if (problem.eight_bits()) refuse({name, " is given; 8-bit attention takes no ", name});
  if (args.score_mod != nullptr) problem.score_mod = add_score_function(args.score_mod, operands);
  if (args.mask_mod != nullptr) problem.mask_mod = add_mask_function(args.mask_mod, operands);
}

void add_function_gradients(const onchip_tensor* gradients, Operands& operands, Backward& problem) {
  const Function& function = problem.forward.score_mod;
  if (!function.present()) refuse({"d_score_tensors is given without score_mod; give both"});
  for (int slot = 0; slot < std::ssize(function.tensors); ++slot) {
    if (!is_given(gradients[slot])) continue;
    const Name name{"d_score_tensors", slot};
    const onchip_tensor& tensor = function.tensors[slot];
    if (loaded_type(tensor.dtype) != ONCHIP_VALUE_REAL) {
      refuse({name, " is given, but its tensor has dtype ", dtype_name(tensor.dtype), " and so no gradient"});
    }
    operands.add(name, gradients[slot], kOnlyFloat32, own_shape(name, tensor, "the shape of its tensor"),
                 Access::kWrite);
    problem.d_score_tensors = {gradients, function.tensors.size()};
  }
}

}  // namespace onchip::api
