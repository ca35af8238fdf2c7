#include "api/shape.hpp"

namespace onchip::api {
namespace {

Phrase describe(const onchip_tensor& tensor) {
  if (!is_given(tensor)) return " is missing";
  if (tensor.rank < 0 || tensor.rank > ONCHIP_MAX_RANK) return joined({" has rank ", tensor.rank});
  return joined({" has shape ", sizes_of(tensor)});
}

}  // namespace

bool check_pair(const char* first_name, const onchip_tensor& first, const char* second_name,
                const onchip_tensor& second) {
  const bool given = is_given(first);
  if (given != is_given(second)) {
    refuse({given ? second_name : first_name, " is missing; give both ", first_name, " and ", second_name,
            ", or neither"});
  }
  return given;
}

void check_rank(Name name, const onchip_tensor& tensor, int rank, const char* sides) {
  if (tensor.rank != rank) refuse({name, describe(tensor), "; it must have rank ", rank, ", ", sides});
}

int check_side(Name name, const onchip_tensor& tensor, int side, const char* meaning, int least, int most) {
  const int64_t size = tensor.shape[side];
  if (size < least || size > most) {
    refuse({name, describe(tensor), ": its ", meaning, " is ", size, " and must be from ", least, " to ", most});
  }
  return static_cast<int>(size);
}

Rows check_rows(Name name, const onchip_tensor& tensor, bool packed, const char* offsets) {
  if (tensor.rank != (packed ? 3 : 4)) {
    refuse({name, describe(tensor), "; it must have ",
            packed ? "rank 3, [tokens, heads, dim], with " : "rank 4, [batch, seq, heads, dim], or rank 3 with ",
            offsets});
  }
  const int token_side = tensor.rank - 3;
  return {
      .packed = packed,
      .batch = packed ? 1 : check_side(name, tensor, 0, "batch size", 0),
      .tokens = check_side(name, tensor, token_side, "number of tokens", 0),
      .heads = check_side(name, tensor, token_side + 1, "number of heads", 1),
      .dim = check_side(name, tensor, token_side + 2, "head dim", 1, ONCHIP_MAX_HEAD_DIM),
  };
}

int check_sequence_count(Name name, const onchip_tensor& offsets) {
  if (offsets.rank != 1) refuse({name, " has rank ", offsets.rank, "; it must have rank 1, [sequences + 1]"});
  if (offsets.shape[0] < 1 || offsets.shape[0] - 1 > kMaxTokens) {
    refuse({name, " has ", offsets.shape[0], " entries; it must have sequences + 1, from 1 to ", kMaxTokens + 1});
  }
  return static_cast<int>(offsets.shape[0] - 1);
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
