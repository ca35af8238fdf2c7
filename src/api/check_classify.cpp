#include "api/checks.hpp"
#include "api/function_operands.hpp"
#include "api/struct_size.hpp"

namespace onchip::api {

Classify check(const onchip_classify_args* given) {
  const Arguments args("args", given, "onchip_classify_args_init");
  const auto length = [](const char* name, int64_t value, int least) {
    return static_cast<int>(within(name, value, least, kMaxTokens));
  };
  constexpr const char* kSides = "[batch, heads, tiles of rows, tiles of keys]";
  check_rank({"any_kept"}, args->any_kept, 4, kSides);
  Classify problem;
  problem.device = args->any_kept.device;
  problem.batch = check_side({"any_kept"}, args->any_kept, 0, "batch size", 0);
  problem.heads = check_side({"any_kept"}, args->any_kept, 1, "number of heads", 1);
  problem.lengths = {length("q_len", args->q_len, 0), length("kv_len", args->kv_len, 0)};
  problem.tile_rows = length("tile_rows", args->tile_rows, 1);
  problem.tile_keys = length("tile_keys", args->tile_keys, 1);

  Operands operands(Purpose::kRun, {"any_kept"}, args->any_kept.device);
  Shape shape = scores_shape(problem.batch, problem.heads, ceil_div(problem.lengths.queries, problem.tile_rows),
                             ceil_div(problem.lengths.keys, problem.tile_keys));
  shape.reason = kSides;
  problem.any_kept = operands.add({"any_kept"}, args->any_kept, kOnlyBool, shape, Access::kWrite);
  problem.all_kept = operands.add({"all_kept"}, args->all_kept, kOnlyBool, shape, Access::kWrite);
  problem.mask_mod = add_mask_function(args->mask_mod, operands);
  operands.check_overlaps();
  return problem;
}

}  // namespace onchip::api
