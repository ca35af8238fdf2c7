#include "api/shape.hpp"

namespace onchip::api {
namespace {

Phrase describe(const onchip_tensor& tensor) {
  if (!is_given(tensor)) return " is missing";
  if (tensor.rank < 0 || tensor.rank > ONCHIP_MAX_RANK) return " has rank " + Phrase(tensor.rank).text;
  return " has shape " + Phrase(sizes_of(tensor)).text;
}

int check_side(Name name, const onchip_tensor& tensor, int side, const char* meaning, int least, int most) {
  const int64_t size = tensor.shape[side];
  if (size < least || size > most) {
    refuse({name, describe(tensor), ": its ", meaning, " is ", size, " and must be from ", least, " to ", most});
  }
  return static_cast<int>(size);
}

}  // namespace

Rows check_rows(Name name, const onchip_tensor& tensor, bool packed) {
  if (tensor.rank != (packed ? 3 : 4)) {
    refuse({name, describe(tensor), "; it must have ",
            packed ? "rank 3, [tokens, heads, dim], when cu_seqlens_q and cu_seqlens_k are given"
                   : "rank 4, [batch, seq, heads, dim], or rank 3 with cu_seqlens_q and cu_seqlens_k"});
  }
  const int token_side = tensor.rank - 3;
  return {
      .packed = packed,
      .batch = packed ? 1 : check_side(name, tensor, 0, "batch size", 0, kMaxTokens),
      .tokens = check_side(name, tensor, token_side, "number of tokens", 0, kMaxTokens),
      .heads = check_side(name, tensor, token_side + 1, "number of heads", 1, kMaxTokens),
      .dim = check_side(name, tensor, token_side + 2, "head dim", 1, ONCHIP_MAX_HEAD_DIM),
  };
}

void check_shape(Name name, const onchip_tensor& tensor, const Shape& shape) {
  bool same = tensor.rank == shape.rank;
  for (int side = 0; same && side < shape.rank; ++side) same = tensor.shape[side] == shape.sizes[side];
  if (!same) {
    refuse({name, describe(tensor), "; it must have shape ", std::span(shape.sizes.data(), shape.rank), ": ",
            shape.reason});
  }
}

}  // namespace onchip::api
