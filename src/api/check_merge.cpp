#include "api/checks.hpp"
#include "api/struct_size.hpp"

namespace onchip::api {

void check(const onchip_merge_args* given, Merge& problem) {
  const Arguments args("args", given, "onchip_merge_args_init");
  within("parts", args->parts, 1, ONCHIP_MAX_MERGE_PARTS);
  if (args->outs == nullptr || args->lses == nullptr) {
    refuse({args->outs == nullptr ? "outs" : "lses", " is null; it must point to ", args->parts, " tensors"});
  }
  const onchip_tensor& first = args->outs[0];
  if (first.rank != 3 && first.rank != 4) {
    refuse({"outs[0] has rank ", first.rank, "; it must be [batch, seq, heads, dim] or [tokens, heads, dim]"});
  }
  const Rows rows = check_rows({"outs", 0}, first, first.rank == 3);
  const Shape out_shape = rows.shape("the shape of outs[0]");
  const Shape lse_shape = rows.lse_shape();

  Operands operands(Purpose::kRun, {"outs", 0}, first.device);
  problem.device = operands.device();
  problem.batch = rows.batch;
  problem.tokens = rows.tokens;
  problem.heads = rows.heads;
  problem.dim = rows.dim;
  problem.parts.resize(args->parts);
  for (int part = 0; part < args->parts; ++part) {
    problem.parts[part].out = operands.add({"outs", part}, args->outs[part], kAnyFloat, out_shape);
    problem.parts[part].lse = operands.add({"lses", part}, args->lses[part], kOnlyFloat32, lse_shape);
  }
  problem.result.out = operands.add({"out"}, args->out, kAnyFloat, out_shape, Access::kWriteInPlace);
  problem.result.lse = operands.add_optional({"lse"}, args->lse, kOnlyFloat32, lse_shape, Access::kWriteInPlace);
  operands.check_overlaps();
}

}  // namespace onchip::api
