// Launches a step of serving: shared prefixes, then prefill with any copy of its keys, then decode of either kind.
#include <algorithm>
#include <tuple>

#include "gpu/launch/forward.hpp"
#include "gpu/launch/mla.hpp"
#include "gpu/launch/paged_forward.hpp"
#include "gpu/plan/paged_plan.hpp"

namespace onchip::cuda {
namespace {

class PagedLauncher {
 public:
  PagedLauncher(const Paged& paged, const plan::PagedPlan& plan, const Queue& queue)
      : paged_(paged), problem_(paged.attention), plan_(plan), queue_(queue) {}

  void run() const {
    if (problem_.packed()) load_kernel_of_copy();
    if (shares()) launch_prefixes();
    if (plan_.unpaged) {
      launch_unpaged(*plan_.unpaged);
    } else {
      launch_prefill(paged_, plan_.prefill, nullptr, nullptr, true);
    }
    if (plan_.decode.blocks > 0) launch_decode();
    launch_decode_combine();
    if (plan_.tall_decode.blocks > 0) launch_tall_decode();
  }

 private:
  [[nodiscard]] KernelFamily family() const { return paged_family(paged_, *queue_.machine.arch); }
  [[nodiscard]] Kernel kernel(const KernelConfig& config) const {
    return kernel_for(problem_.device, config, [&] { return family(); });
  }

  template <typename T>
  [[nodiscard]] T* at(size_t offset) const {
    return in_workspace<T>(queue_, offset);
  }

  [[nodiscard]] bool shares() const { return plan_.prefix.forward.blocks > 0; }

  [[nodiscard]] bool prefills() const { return plan_.prefill.blocks > 0 || plan_.unpaged; }

  // A family is loaded only when a kernel is missing. Layers with and without a window may share every kernel but this,
  // so an engine's warm-up would leave it out.
  void load_kernel_of_copy() const {
    const Arch& arch = *queue_.machine.arch;
    if (!plan::unpage_config(paged_, plan::key_source(paged_), arch)) return;
    std::ignore = kernel(config_of(plan::ForwardFamily(problem_, arch, {kPagedKeys}).members().front().kernel));
  }

  // `lengths`, if given, stand in for those of the call.
  void launch_prefill(const Paged& paged, plan::ForwardPlan plan, const int* table_rows, const int* lengths,
                      bool is_last) const {
    if (plan.blocks == 0) return;
    if (lengths != nullptr) {
      plan.work.grid.sequences.kv_starts = lengths;
      plan.work.grid.sequences.kv_starts_stride = 1;
    }
    with_forward_params(paged, paged.attention, plan, queue_, table_rows, [&](auto params) {
      launch_forward(kernel(config_of(plan.kernel)), params, problem_, plan, queue_, is_last);
    });
  }

  void launch_unpaged(const plan::UnpagePlan& plan) const {
    const UnpageParams params{.work = plan.work,
                              .pages = paged_.pages,
                              .k = stored_keys(paged_),
                              .v = stored_values(paged_),
                              .static_scales = !paged_.scales.dynamic,
                              .has_score_function = problem_.score_mod.present(),
                              .kv_heads = Divisor(problem_.kv_heads),
                              .tables = {at<int>(plan.counting_at), at<int>(plan.table_rows_at),
                                         at<int>(plan.copied_lengths_at), at<int>(plan.other_lengths_at)},
                              .k_copy = at<u16>(plan.keys_at),
                              .v_copy = at<u16>(plan.values_at)};
    launch(kernel(plan.config), queue_.machine.sms * UnpageParams::kCtasPerSm, UnpageParams::kThreads, &params,
           queue_.stream);
    const UnpagedTables& tables = params.tables;
    Paged copy = plan::on_copy(paged_, plan.work.room);
    copy.attention.k.data = params.k_copy;
    copy.attention.v.data = params.v_copy;
    copy.pages.table = tables.counting;
    // The longest sequences go last, so that decode can fill their tail.
    launch_prefill(paged_, plan_.prefill, nullptr, tables.other_lengths, false);
    launch_prefill(copy, plan.forward, tables.table_rows, problem_.packed() ? tables.copied_lengths : nullptr, true);
  }

  void launch_tall_decode() const {
    // It writes results itself, so it must wait for a combine kernel of split-KV, which writes every row.
    const bool follows_forward =
        prefills() && plan_.prefill.work.splits.value() == 1 && problem_.max_multiprocessors == 0;
    mla::launch_plan(paged_, plan_.tall_decode, queue_, follows_forward, [&] { return family(); });
  }

  void launch_prefixes() const {
    const plan::PrefixPlan& plan = plan_.prefix;
    Attention gathered = plan.gathered;
    const auto extent = [&](int dim) { return Extent{gathered.q_tokens, gathered.heads, dim}; };
    gathered.q = dense_view(at<void>(plan.queries_at), problem_.q.dtype, extent(gathered.head_dim));
    gathered.out = dense_floats(queue_, plan.forward.outs_at, extent(gathered.v_head_dim));
    gathered.lse = dense_floats(queue_, plan.forward.lses_at, extent(1));

    const PrefixParams search{.work = plan_.decode.work,
                              .pages = paged_.pages,
                              .matches = at<PrefixParams::Match>(plan.matches_at),
                              .prefixes = at<SharedPrefix>(plan.prefixes_at),
                              .starts = at<int>(plan.starts_at),
                              .lengths = at<int>(plan.lengths_at),
                              .table_rows = at<int>(plan.table_rows_at),
                              .q = by_origin(problem_.q, problem_),
                              .gathered = by_origin(gathered.q, gathered),
                              .gathered_tokens = gathered.q_tokens,
                              .heads = gathered.heads,
                              .head_dim = gathered.head_dim};
    for (const bool lays_out : {false, true}) {
      launch(kernel(PrefixConfig{lays_out}), problem_.batch, PrefixParams::kThreads, &search, queue_.stream);
    }

    with_forward_params(paged_, gathered, plan.forward, queue_, search.table_rows, [&](auto params) {
      params.work.grid.sequences.q_starts = search.starts;
      params.work.grid.sequences.kv_starts = search.lengths;
      params.lse_split_stride = plan::query_rows(gathered);
      params.out_split_stride = params.lse_split_stride * gathered.v_head_dim;
      const plan::ForwardKernel& forward = plan.forward.kernel;
      launch(kernel(config_of(forward)), plan.forward.blocks, forward.threads, &params, queue_.stream);
    });
  }

  [[nodiscard]] DecodeWork decode_work() const {
    DecodeWork work = plan_.decode.work;
    if (shares()) work.prefixes = at<SharedPrefix>(plan_.prefix.prefixes_at);
    return work;
  }

  [[nodiscard]] DecodeParts parts() const {
    const plan::DecodePlan& plan = plan_.decode;
    return {at<PartList>(plan.lists_at), at<PartSoftmax>(plan.softmaxes_at), at<float>(plan.sums_at)};
  }

  void launch_decode() const {
    const plan::DecodePlan& plan = plan_.decode;
    const bool after_forward = prefills() || shares();
    const DecodeParams params{
        .work = decode_work(),
        .pages = paged_.pages,
        .q = by_origin(problem_.q, problem_),
        .k = problem_.k,
        .v = problem_.v,
        .scales = paged_.scales,
        .score = plan::score_params(problem_),
        .parts = parts(),
        .has_inputs = (after_forward && problem_.max_multiprocessors == 0) || !queue_.machine.arch->pdl,
        .lockstep = plan.lockstep,
        .prefetch_steps = 2,
        .tree = {problem_.tree_mask, problem_.tree_tokens},
        .k_offset = KeyOffset::of(paged_.format.k_offset),
    };
    launch(kernel(plan.config), plan.blocks, 32 * plan.config.warps, &params, queue_.stream);
  }

  void launch_decode_combine() const {
    const plan::DecodePlan& plan = plan_.decode;
    const plan::PrefixPlan& prefix = plan_.prefix;
    const int slices = ceil_div(problem_.v_head_dim, 4 * plan.part_lanes);
    const int warps = plan.blocks > 0 ? problem_.batch * problem_.kv_heads * plan.row_warps * slices : 0;
    const DecodeCombineParams params{.work = decode_work(),
                                     .pages = paged_.pages,
                                     .combining_ctas = ceil_div(warps, DecodeCombineParams::kWarps),
                                     .parts = parts(),
                                     .columns = plan.config.padded(problem_.v_head_dim),
                                     .part_lanes = plan.part_lanes,
                                     .slices = Divisor(slices),
                                     .row_warps = Divisor(plan.row_warps),
                                     .kv_heads = Divisor(problem_.kv_heads),
                                     .heads = problem_.heads,
                                     .dim = problem_.v_head_dim,
                                     .aligned_out = plan::has_aligned_rows(problem_.out, problem_.v_head_dim, 4),
                                     .out = by_origin(problem_.out, problem_),
                                     .lse = by_origin(problem_.lse, problem_),
                                     .sinks = problem_.sinks,
                                     .prefix_outs = at<float>(prefix.forward.outs_at),
                                     .prefix_lses = at<float>(prefix.forward.lses_at),
                                     .prefix_splits = prefix.forward.work.splits.value(),
                                     .prefix_rows = plan::query_rows(prefix.gathered)};
    // Under `indices`, only the forward kernel knows which pages count.
    const bool checks_pages = prefills() && !problem_.indices.present();
    const int blocks = params.combining_ctas + (checks_pages ? problem_.batch : 0);
    if (blocks > 0)
      launch(kernel(DecodeCombineConfig{}), blocks, 32 * DecodeCombineParams::kWarps, &params, queue_.stream);
  }

  const Paged& paged_;
  const Attention& problem_;
  const plan::PagedPlan& plan_;
  const Queue& queue_;
};

}  // namespace

KernelFamily paged_family(const Paged& problem, const Arch& arch) {
  if (plan::has_mla_kernel(problem, arch)) return mla::family(problem);
  KernelFamily family = forward_family(problem.attention, arch, plan::key_source(problem));
  for (const int head_warps : plan::kHeadWarpCounts) {
    if (!plan::is_decodable(problem)) break;
    if (const auto config = plan::decode_config(problem, head_warps, arch)) family.emplace_back(*config);
  }
  family.emplace_back(DecodeCombineConfig{});
  const auto extend = [&](const KernelFamily& more) {
    for (const KernelConfig& config : more) {
      if (std::ranges::find(family, config) == family.end()) family.push_back(config);
    }
  };
  if (plan::can_decode_tall(problem, arch)) extend(mla::family(problem));
  if (const auto config = plan::unpage_config(problem, plan::key_source(problem), arch)) {
    family.emplace_back(*config);
    extend(forward_family(problem.attention, arch, {kPagedKeys}));
  }
  if (problem.share_prefixes) family.insert(family.end(), {PrefixConfig{false}, PrefixConfig{true}});
  return family;
}

size_t workspace_bytes(const Paged& problem) {
  const Machine machine = machine_of(problem.attention);
  if (plan::has_mla_kernel(problem, *machine.arch)) return mla::workspace_bytes(problem);
  return plan::plan_paged(problem, machine).workspace_bytes;
}

void paged(const Paged& problem, const Allocate& allocate, void* stream) {
  const Machine machine = machine_of(problem.attention);
  if (plan::has_mla_kernel(problem, *machine.arch)) return mla::run(problem, allocate, stream);
  const plan::PagedPlan plan = plan::plan_paged(problem, machine);
  const Queue queue{machine, stream, allocate(plan.workspace_bytes)};
  const DeviceScope scope(problem.attention.device);
  PagedLauncher(problem, plan, queue).run();
}

void precompile(const Paged& problem, const Arch& arch) {
  KernelFamily family = paged_family(problem, arch);
  family.emplace_back(append_config(problem.attention.q.dtype, problem.attention.k.dtype, problem.format));
  precompile_family(family, arch);
}

}  // namespace onchip::cuda
