#include "cpu/sequences.hpp"

namespace onchip::cpu {
namespace {

int boundary(const View& cu_seqlens, int index) {
  return static_cast<const int32_t*>(cu_seqlens.data)[index * cu_seqlens.batch_stride];
}

Range span_of(const View& cu_seqlens, int index, int tokens) {
  return cu_seqlens.present() ? Range{boundary(cu_seqlens, index), boundary(cu_seqlens, index + 1)} : Range{0, tokens};
}

}  // namespace

Sequence sequence_of(const Attention& problem, int index, const Pages* pages) {
  const Range queries = span_of(problem.cu_seqlens_q, index, problem.q_tokens);
  const Range keys = span_of(problem.cu_seqlens_k, index, pages != nullptr ? pages->length(index) : problem.kv_tokens);
  return {index, problem.packed() ? 0 : index, queries.begin, keys.begin, {queries.size(), keys.size()}};
}

Work whole_head(const Attention& problem, const Sequence& sequence, int kv_head) {
  const int group = problem.heads / problem.kv_heads;
  return {sequence, kv_head, group, 0, int64_t{sequence.lengths.queries} * group, {0, sequence.lengths.keys}};
}

Range visible_keys(const Attention& problem, const Work& work) {
  if (work.rows == 0) return {};
  const Range keys = intersect(work.keys, problem.visibility.keys_of_any(work.tokens(), work.sequence.lengths));
  return keys.size() > 0 ? keys : Range{};
}

double cost_of(const Attention& problem, const Work& work) {
  if (work.rows == 0) return 0;
  // Reading a row or a key from memory takes about as long as this many pairs of the two.
  constexpr double kPairsPerRead = 16;
  const Range typical_keys = problem.visibility.keys_of(work.token_of(work.rows / 2), work.sequence.lengths);
  const double pairs = static_cast<double>(work.rows) * intersect(work.keys, typical_keys).size();
  const double reads = static_cast<double>(work.rows) + visible_keys(problem, work).size();
  return (pairs + reads * kPairsPerRead) * (problem.head_dim + problem.v_head_dim);
}

std::vector<RowIndex> unmatched_rows(const Attention& problem, const View& cu_seqlens, int tokens, int heads) {
  std::vector<RowIndex> rows;
  if (!problem.packed()) return rows;
  for (const Range gap : {Range{0, boundary(cu_seqlens, 0)}, Range{boundary(cu_seqlens, problem.batch), tokens}}) {
    for (int token = gap.begin; token < gap.end; ++token) {
      for (int head = 0; head < heads; ++head) rows.push_back({0, token, head});
    }
  }
  return rows;
}

}  // namespace onchip::cpu
