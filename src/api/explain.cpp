// The entry point that plans a call for an imagined GPU.
#include "api/checks.hpp"
#include "api/status.hpp"
#include "api/struct_size.hpp"
#include "gpu/plan/cost.hpp"

namespace onchip::api {
namespace {

plan::RatedMachine rated_machine(const onchip_explain_args& args, int max_sms) {
  within("multiprocessors", double(args.multiprocessors), 1, 4096);
  within("l2_bytes", double(args.l2_bytes), 1e6, 1e10);
  within("flops_per_second", args.flops_per_second, 1e9, 1e21);
  within("bytes_per_second", args.bytes_per_second, 1e9, 1e21);
  const Machine whole{static_cast<int>(args.multiprocessors), args.l2_bytes, &kHopper};
  return {whole.limited_to(max_sms), args.flops_per_second / whole.sms, args.bytes_per_second};
}

void check_explainable(const Attention& problem) {
  const auto refuse_if = [](bool given, const char* name, const char* reason) {
    if (given) refuse({name, " is given; ", reason}, ONCHIP_UNSUPPORTED);
  };
  refuse_if(problem.packed(), "cu_seqlens_q", "the cost of a packed batch depends on what it holds");
  refuse_if(problem.mask.present(), "mask", "the cost of a mask depends on what it holds");
  refuse_if(problem.mask_mod.present(), "mask_mod", "the cost of a mask depends on what it holds");
  refuse_if(problem.score_mod.present(), "score_mod", "the cost model has none");
  refuse_if(problem.bias.present(), "bias", "the cost model has none");
  refuse_if(problem.absorbed(), "v as a view of k", "the cost model has no absorbed MLA");
  refuse_if(problem.quantizes, "precision", "the cost model has no quantiser, so explain a call on quantised operands");
  constexpr double kMostRows = 0x1p40;  // so that no count of a plan overflows
  const double rows = double(problem.batch) * problem.heads * max(problem.q_tokens, problem.kv_tokens);
  if (rows > kMostRows) refuse({"batch, heads and length together make ", rows, " rows; the most is 2^40"});
}

template <typename Problem>
onchip_explanation explain_checked(const onchip_explain_args& args, const Problem& problem) {
  const Attention& attention = forward_of(problem);
  check_explainable(attention);
  const plan::RatedMachine gpu = rated_machine(args, attention.max_multiprocessors);
  if (attention.batch > 0 && attention.q_tokens > 0 && attention.kv_tokens > 0) return plan::explain(problem, gpu);
  onchip_explanation nothing{};
  nothing.kernel = "";
  return nothing;
}

void explain_call(const onchip_explain_args* given, onchip_explanation* explanation) {
  const Arguments args("args", given, "onchip_explain_args_init");
  check_struct_size("explanation", explanation, "onchip_explanation_init");
  const int calls = int{args->attention != nullptr} + int{args->backward != nullptr} + int{args->paged != nullptr};
  if (calls != 1) refuse({calls, " of attention, backward and paged are given; give exactly one"});
  const auto of = [&](const auto* call) { return explain_checked(*args, check(call, Purpose::kPrecompile)); };
  const size_t size = explanation->struct_size;
  if (args->attention != nullptr) *explanation = of(args->attention);
  if (args->backward != nullptr) *explanation = of(args->backward);
  if (args->paged != nullptr) *explanation = of(args->paged);
  explanation->struct_size = size;
}

}  // namespace
}  // namespace onchip::api

onchip_status onchip_explain(const onchip_explain_args* args, onchip_explanation* explanation) {
  return onchip::api::guarded([&] { onchip::api::explain_call(args, explanation); });
}
