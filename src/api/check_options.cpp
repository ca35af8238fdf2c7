#include <climits>
#include <cmath>
#include <limits>

#include "api/checks.hpp"

namespace onchip::api {
namespace {

using Float = std::numeric_limits<float>;

float check_scale(double scale, int head_dim) {
  if (std::isnan(scale)) return static_cast<float>(1 / std::sqrt(static_cast<double>(head_dim)));
  if (std::abs(scale) > Float::max()) refuse({"scale is ", scale, "; it must be finite in float32"});
  return static_cast<float>(scale);
}

float check_softcap(double softcap) {
  const bool is_normal = softcap >= Float::min() && softcap <= Float::max();
  if (softcap != 0 && !is_normal) {
    refuse({"softcap is ", softcap, "; it must be positive and finite in float32, or 0 for none"});
  }
  return static_cast<float>(softcap);
}

float check_dropout(double dropout) {
  if (std::isnan(dropout) || dropout < 0 || dropout >= 1) {
    refuse({"dropout is ", dropout, "; it must be at least 0 and less than 1"});
  }
  constexpr float kJustBelowOne = 1 - Float::epsilon() / 2;
  return min(static_cast<float>(dropout), kJustBelowOne);
}

int check_window_side(const char* name, int64_t side) {
  if (side < ONCHIP_OPEN) refuse({name, " is ", side, "; it must be at least 0, or ONCHIP_OPEN (-1) for no bound"});
  return side == ONCHIP_OPEN ? kOpenSide : static_cast<int>(min<int64_t>(side, kOpenSide));
}

// A count above `most` means what `most` does.
int check_count(const char* name, int64_t count, const char* meaning_of_zero, int most) {
  if (count < 0) refuse({name, " is ", count, "; it must be positive, or 0 ", meaning_of_zero});
  return static_cast<int>(min<int64_t>(count, most));
}

int check_max_length(const char* name, int64_t hint, int tokens, bool packed) {
  const int length = check_count(name, hint, "if unknown", tokens);
  return packed && hint > 0 ? length : tokens;
}

void choose_qk_type(const onchip_attention_args& args, Attention& problem) {
  const int asked = check_precision(args.precision);
  if (args.q.dtype == ONCHIP_FLOAT8_E4M3) {
    if (asked != 0) {
      refuse({"precision is ", precision_name(asked),
              ", but q has dtype float8_e4m3, which is used as it is; give no precision"});
    }
    problem.qk_type = kE4M3;
  } else if (is_quantized(args.q.dtype)) {
    problem.qk_type = args.q.dtype == ONCHIP_QUANTIZED_INT8 ? kInt8 : kE4M3;
    if (asked != 0 && asked != problem.qk_type) {
      refuse({"precision is ", precision_name(asked), ", but q was quantised to ", precision_name(problem.qk_type),
              "; give that precision, or none"});
    }
  } else {
    problem.qk_type = asked;
    problem.quantizes = asked != 0;
  }
}

}  // namespace

int check_precision(int64_t precision) {
  if (precision == ONCHIP_PRECISION_OF_INPUTS) return 0;
  if (precision == ONCHIP_PRECISION_FP8) return kE4M3;
  if (precision == ONCHIP_PRECISION_INT8) return kInt8;
  refuse({"precision is ", precision,
          "; it must be ONCHIP_PRECISION_OF_INPUTS (0), ONCHIP_PRECISION_FP8 (1) or ONCHIP_PRECISION_INT8 (2)"});
}

void check_options(const onchip_attention_args& args, Attention& problem) {
  problem.max_q_len = check_max_length("max_seqlen_q", args.max_seqlen_q, problem.q_tokens, problem.packed());
  problem.max_kv_len = check_max_length("max_seqlen_k", args.max_seqlen_k, problem.kv_tokens, problem.packed());
  problem.scale = check_scale(args.scale, problem.head_dim);
  problem.softcap = check_softcap(args.softcap);
  problem.visibility = {
      .left = check_window_side("window_left", args.window_left),
      .right = check_window_side("window_right", args.window_right),
      .chunk = check_count("chunk", args.chunk, "for none", kMaxTokens),
  };
  if (args.causal != 0) problem.visibility.right = 0;
  problem.dropout = check_dropout(args.dropout);
  problem.dropout_seed = args.dropout_seed;
  problem.deterministic = args.deterministic != 0;
  problem.max_multiprocessors = check_count("max_multiprocessors", args.max_multiprocessors, "for all", INT_MAX);
  choose_qk_type(args, problem);
}

void check_no_dropout_or_bias(const onchip_attention_args& args, const char* kind) {
  if (args.dropout != 0) refuse({"dropout is ", args.dropout, "; ", kind, " has no dropout"});
  if (is_given(args.bias)) refuse({"bias is given; ", kind, " takes no bias"});
}

}  // namespace onchip::api
