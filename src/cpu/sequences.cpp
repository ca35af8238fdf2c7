#include "cpu/sequences.hpp"

#include "cpu/parallel.hpp"

namespace onchip::cpu {
namespace {

int boundary(const View& cu_seqlens, int index) { return cu_seqlens.as<int>()[index * cu_seqlens.batch_stride]; }

Range span_of(const View& cu_seqlens, int index, int tokens) {
  return cu_seqlens.present() ? Range{boundary(cu_seqlens, index), boundary(cu_seqlens, index + 1)} : Range{0, tokens};
}

}  // namespace

Work whole_head(const Attention& problem, int sequence, int kv_head, const Pages* pages) {
  const Range queries = span_of(problem.cu_seqlens_q, sequence, problem.q_tokens);
  const Range keys =
      span_of(problem.cu_seqlens_k, sequence, pages != nullptr ? pages->length(sequence) : problem.kv_tokens);
  const Sequence place{
      sequence, problem.packed() ? 0 : sequence, queries.begin, keys.begin, {queries.size(), keys.size()}};
  const int group = problem.heads / problem.kv_heads;
  return {place, kv_head, group, 0, int64_t{queries.size()} * group, {0, keys.size()}};
}

std::vector<Work> whole_heads(const Attention& problem, const Pages* pages) {
  std::vector<Work> heads;
  heads.reserve(int64_t{problem.batch} * problem.kv_heads);
  for (int index = 0; index < problem.batch; ++index) {
    for (int kv_head = 0; kv_head < problem.kv_heads; ++kv_head)
      heads.push_back(whole_head(problem, index, kv_head, pages));
  }
  return heads;
}

Range visible_keys(const Attention& problem, const Work& work) {
  if (work.rows == 0) return {};
  const Range keys =
      intersect(work.keys, visibility_of(problem, work).keys_of_any(work.tokens(), work.sequence.lengths));
  return keys.size() > 0 ? keys : Range{};
}

double cost_of(const Attention& problem, const Work& work) {
  if (work.rows == 0) return 0;
  // Reading a row or a key from memory takes about as long as this many pairs of the two.
  constexpr double kPairsPerRead = 16;
  const Range typical_keys = problem.visibility.keys_of(work.token_of(work.rows / 2), work.sequence.lengths);
  double pairs = static_cast<double>(work.rows) * intersect(work.keys, typical_keys).size();
  double keys_read = visible_keys(problem, work).size();
  if (problem.indices.present()) {
    pairs *= min(1.0, static_cast<double>(problem.top_k) / max(typical_keys.size(), 1));
    keys_read = pairs / work.group;
  }
  const double reads = static_cast<double>(work.rows) + keys_read;
  return (pairs + reads * kPairsPerRead) * (problem.head_dim + problem.v_head_dim);
}

void for_each_padding_row(const Attention& problem, const View& cu_seqlens, int tokens, int heads,
                          const std::function<void(RowIndex)>& visit) {
  if (!problem.packed()) return;
  for (const Range gap : {Range{0, boundary(cu_seqlens, 0)}, Range{boundary(cu_seqlens, problem.batch), tokens}}) {
    for_each_row(1, gap.size(), heads, problem.head_dim, [&](RowIndex row) {
      visit({0, gap.begin + row.token, row.head});
    });
  }
}

}  // namespace onchip::cpu
