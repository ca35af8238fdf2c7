#include "gpu/jit/sources.hpp"

#include <map>
#include <string>

namespace onchip::cuda {
namespace {

std::string literal(const std::string& text) { return text; }
std::string literal(bool value) { return value ? "true" : "false"; }
std::string literal(int value) { return std::to_string(value); }

template <typename First, typename... Rest>
std::string braced(const First& first, const Rest&... rest) {
  std::string text = "{";
  text += literal(first);
  (text.append(", ").append(literal(rest)), ...);
  return text + "}";
}

// The structured bindings stop compiling when a struct gains a field that is not written out here.
std::string initialiser(const ScoreKind& score) {
  const auto& [softcap, alibi, odd_scale, dropout, mask, bias] = score;
  return braced(softcap, alibi, odd_scale, dropout, mask, bias);
}

std::string initialiser(const KeySource& source) {
  const auto& [quantized, paged, gathered, fp8_cache] = source;
  return braced(quantized, paged, gathered, fp8_cache);
}

std::string initialiser(const ForwardTiling& tiling) {
  const auto& [warpgroups, keys, q_stages, kv_stages, held_columns, take_turns, bias_stages] = tiling;
  return braced(warpgroups, keys, q_stages, kv_stages, held_columns, take_turns, bias_stages);
}

std::string initialiser(const ForwardConfig& config) {
  const auto& [dtype, depth, v_dim, aligned_out, chunked, source, score, tiling] = config;
  return braced(dtype, depth, v_dim, aligned_out, chunked, initialiser(source), initialiser(score),
                initialiser(tiling));
}

std::string initialiser(const BackwardTiling& tiling) {
  const auto& [rows, q_stages, d_out_stages, d_q_buffers, held_keys, held_values, value_parts, own_staging, take_turns,
               lone_d_q, bias_stages] = tiling;
  return braced(rows, q_stages, d_out_stages, d_q_buffers, held_keys, held_values, value_parts, own_staging, take_turns,
                lone_d_q, bias_stages);
}

std::string initialiser(const BackwardConfig& config) {
  const auto& [dtype, head_dim, v_dim, aligned_out, chunked, for_values, for_keys, score, tiling] = config;
  return braced(dtype, head_dim, v_dim, aligned_out, chunked, for_values, for_keys, initialiser(score),
                initialiser(tiling));
}

std::string include(const std::string& file) { return "#include \"" + file + "\"\n"; }

template <typename T>
std::string constant(const std::string& name, const T& value) {
  return "constexpr auto " + name + " = " + literal(value) + ";\n";
}

KernelSource kernel(const std::string& name, const std::string& constants, int shared_bytes = 0) {
  static const std::map<std::string, std::string> files = {
      {"forward", "sm90/forward/forward.cuh"},
      {"backward", "sm90/backward/backward.cuh"},
      {"bias_gradient", "sm90/backward/bias_gradient.cuh"},
      {"delta", "portable/backward/preprocess.cuh"},
      {"gather", "portable/backward/postprocess.cuh"},
      {"merge", "portable/combine/combine.cuh"},
      {"decode", "portable/decode/decode.cuh"},
      {"decode_merge", "portable/decode/combine.cuh"},
      {"prefix", "portable/decode/prefix.cuh"},
      {"centres", "portable/quantize/centres.cuh"},
      {"quantize", "portable/quantize/quantize.cuh"},
      {"append", "portable/append/append.cuh"},
      {"probe", "sm90/probe/probe.cuh"},
      {"align_bias", "portable/mask/align_bias.cuh"},
      {"list_blocks", "portable/mask/list_blocks.cuh"},
      {"prepare_mask", "portable/mask/prepare_mask.cuh"},
      {"screen_keys", "portable/mask/screen_keys.cuh"},
  };
  return {"onchip_" + name, constants + include(files.at(name)), shared_bytes};
}

}  // namespace

KernelSource source_of(const ForwardConfig& config) {
  const std::string value = "onchip::ForwardConfig" + initialiser(config);
  return kernel("forward", include("sm90/forward/config.h") + constant("kConfig", value), config.shared_bytes());
}

KernelSource source_of(const BackwardConfig& config) {
  const std::string value = "onchip::BackwardConfig" + initialiser(config);
  return kernel("backward", include("sm90/backward/config.h") + constant("kConfig", value), config.shared_bytes());
}

KernelSource source_of(const Specialised& config) {
  std::string constants;
  for (const auto& [name, value] : config.constants) {
    if (!name.empty()) constants += constant(std::string(name), value);
  }
  KernelSource source = kernel(std::string(config.name), constants, config.shared_bytes);
  source.most_shared = config.most_shared;
  return source;
}

}  // namespace onchip::cuda
