#include "cpu/key_list.hpp"

#include <algorithm>
#include <span>

namespace onchip::cpu {

Work KeyList::listed(Work token) {
  const View& indices = problem_.indices;
  const RowIndex query = token.query_index(0);
  const int64_t first = indices.offset(query.batch, query.token, token.kv_head);
  const Range seen = problem_.visibility.keys_of(token.token_of(0), token.sequence.lengths);
  keys_.resize(max(problem_.top_k, 1));  // an empty list needs an address too
  int count = 0;
  for (int place = 0; place < problem_.top_k; ++place) {
    keys_[count] = indices.as<int>()[first + place * indices.dim_stride];
    count += seen.contains(keys_[count]) ? 1 : 0;
  }
  // In order, a range of keys is a range of the list, and the caller's order changes no bit of the result.
  const std::span keys = std::span(keys_).first(count);
  if (!std::ranges::is_sorted(keys)) std::ranges::sort(keys);
  const auto place_of = [&](int key) { return static_cast<int>(std::ranges::lower_bound(keys, key) - keys.begin()); };
  token.keys = {place_of(token.keys.begin), place_of(token.keys.end)};
  token.sequence.lengths.keys = count;
  token.listed = keys_.data();
  return token;
}

}  // namespace onchip::cpu
