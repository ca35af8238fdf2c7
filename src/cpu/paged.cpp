#include "cpu/backend.hpp"
#include "cpu/cache_rows.hpp"
#include "cpu/forward.hpp"

namespace onchip::cpu {
namespace {

RowSource::Reader page_reader(const Pages& pages, const TileOps& ops, const CacheRows& rows) {
  return [&](const Sequence& sequence, RowIndex first, int count, Matrix to) {
    for (int done = 0; done < count;) {
      const RowIndex index = cache_index(pages, sequence.index, first.token + done, first.head);
      const int in_page = min(count - done, pages.size.value() - index.token);
      rows.load(ops, sequence.index, index, in_page, to.from_row(done));
      done += in_page;
    }
  };
}

}  // namespace

void paged(const Paged& problem, const TileOps& ops) {
  const Attention& attention = problem.attention;
  const auto keys = CacheRows::of_keys(attention.k, problem.scales, problem.format, attention.head_dim);
  const auto values = CacheRows::of_values(attention.v, problem.scales, problem.format, attention.v_head_dim);
  const ForwardInputs inputs = {.q = {attention.q, attention.head_dim},
                                .k = {page_reader(problem.pages, ops, keys), attention.head_dim},
                                .v = {page_reader(problem.pages, ops, values), attention.v_head_dim},
                                .pages = &problem.pages};
  attend(attention, inputs, ops);
}

}  // namespace onchip::cpu
