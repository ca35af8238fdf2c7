#include "cpu/backend.hpp"
#include "cpu/forward.hpp"

namespace onchip::cpu {
namespace {

RowSource::Reader page_reader(const Paged& problem, const TileOps& ops, const View& cache, const View& scale, int dim) {
  return [&, dim](const Sequence& sequence, RowIndex first, int count, Matrix to) {
    for (int done = 0; done < count;) {
      const RowIndex index = cache_index(problem.pages, sequence.index, first.token + done, first.head);
      const int in_page = min(count - done, problem.pages.size.value() - index.token);
      TensorRows rows = rows_at(cache, index);
      if (scale.present()) rows.scales = &cache_scale(scale, problem.scales.dynamic, sequence.index, index);
      rows.scale_stride = scale.token_stride;
      ops.load(rows, in_page, dim, to.from_row(done));
      done += in_page;
    }
  };
}

}  // namespace

void paged(const Paged& problem, const TileOps& ops) {
  const Attention& attention = problem.attention;
  const auto in_pages = [&](const View& cache, const View& scale, int dim) {
    return RowSource(page_reader(problem, ops, cache, scale, dim), dim);
  };
  const ForwardInputs inputs = {.q = {attention.q, attention.head_dim},
                                .k = in_pages(attention.k, problem.scales.k, attention.head_dim),
                                .v = in_pages(attention.v, problem.scales.v, attention.v_head_dim),
                                .pages = &problem.pages};
  attend(attention, inputs, ops);
}

}  // namespace onchip::cpu
