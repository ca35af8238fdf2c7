// onchip._core: the C ABI for Python. Keep _core.pyi in step.
#include <algorithm>
#include <array>
#include <vector>

#include "arguments.hpp"
#include "memory.hpp"
#include "pytorch.hpp"

namespace onchip::python {
namespace {

PyObject* unreadable_layout_error = nullptr;

PyObject* exception_for(onchip_status status) {
  switch (status) {
    case ONCHIP_INVALID_ARGUMENT:
      return PyExc_ValueError;
    case ONCHIP_UNSUPPORTED:
      return PyExc_NotImplementedError;
    case ONCHIP_UNREADABLE_LAYOUT:
      return unreadable_layout_error;
    case ONCHIP_OUT_OF_MEMORY:
      return PyExc_MemoryError;
    default:
      return PyExc_RuntimeError;
  }
}

// Runs Python's signal handlers. What one of them raises stays set until `call` throws it.
int32_t handle_signals(void* /*context*/) {
  const nb::gil_scoped_acquire locked;
  return PyErr_CheckSignals();
}

// Python handles signals on its main thread alone, so no other thread needs to take the GIL for them.
void watch_signals_if_main_thread() {
  thread_local bool is_decided = false;
  if (is_decided) return;
  const nb::object main_thread = nb::module_::import_("threading").attr("main_thread")();
  const bool is_main = nb::cast<unsigned long>(main_thread.attr("ident")) == PyThread_get_thread_ident();
  if (is_main) onchip_set_interrupt_check(handle_signals, nullptr);
  is_decided = true;
}

// Any call into the library may compute or compile, so each runs without the GIL.
template <class Function, class... Arguments>
void call(Function function, Arguments... arguments) {
  watch_signals_if_main_thread();
  onchip_status status = ONCHIP_OK;
  {
    const nb::gil_scoped_release unlocked;
    status = function(arguments...);
  }
  if (status == ONCHIP_OK) return;
  if (PyErr_Occurred() == nullptr) PyErr_Format(exception_for(status), "%s", onchip_last_error());
  throw nb::python_error();
}

nb::tuple attention(const nb::tuple& inputs, const nb::dict& options, nb::handle out, nb::handle lse) {
  CallArgs args = read_attention(inputs, options, out, lse);
  Memory memory(inputs, options, args.q.device);
  nb::tuple results = memory.results(args, out, lse);
  call(onchip_attention_allocating, &args, Memory::workspace, &memory, current_stream(args.q.device));
  return results;
}

nb::tuple backward(const nb::tuple& inputs, const nb::dict& options, nb::handle out, nb::handle lse,
                   const nb::tuple& gradients, bool shard, bool accumulate) {
  const CallArgs forward = read_attention(inputs, options, out, lse);
  BackwardArgs args = read_backward(forward, options, gradients);
  args.all_keys = !shard;
  args.accumulate = accumulate;
  std::vector<onchip_tensor> d_score_tensors;
  if (forward.score_mod != nullptr) {
    d_score_tensors = read_tensors(Gradients(gradients).get<"d_score_tensors">(), "the gradient of a captured tensor");
    d_score_tensors.resize(forward.score_mod->tensor_count);
    args.d_score_tensors = d_score_tensors.data();
  }
  Memory memory(inputs, options, forward.q.device);
  nb::tuple results = memory.gradients(args, gradients);
  call(onchip_backward_allocating, &args, Memory::workspace, &memory, current_stream(forward.q.device));
  return results;
}

nb::tuple quantized_bytes(const nb::tuple& inputs, const nb::dict& options) {
  const QuantizeArgs args = read_quantize(inputs, options);
  std::array<size_t, 3> bytes{};
  call(onchip_quantize_bytes, &args, bytes.data());
  return nb::make_tuple(bytes[0], bytes[1], bytes[2]);
}

void quantize(const nb::tuple& inputs, const nb::dict& options, nb::handle q_out, nb::handle k_out, nb::handle v_out) {
  QuantizeArgs args = read_quantize(inputs, options);
  args.q_out = address_of(q_out);
  args.k_out = address_of(k_out);
  args.v_out = address_of(v_out);
  call(onchip_quantize, &args, current_stream(args.q.device));
}

size_t prepared_mask_bytes(nb::handle source) {
  const onchip_tensor mask = read_mask(source);
  size_t bytes = 0;
  call(onchip_prepared_mask_bytes, &mask, &bytes);
  return bytes;
}

void prepare_mask(nb::handle source, nb::handle prepared) {
  const onchip_tensor mask = read_mask(source);
  call(onchip_prepare_mask, &mask, address_of(prepared), current_stream(mask.device));
}

void classify_tiles(nb::handle form, int64_t q_len, int64_t kv_len, int64_t tile, nb::handle any_kept,
                    nb::handle all_kept) {
  const OwnedFunction function(form);
  ClassifyArgs args;
  args.mask_mod = &function.get();
  args.q_len = q_len;
  args.kv_len = kv_len;
  args.tile_rows = args.tile_keys = tile;
  args.any_kept = read_tensor(any_kept, "any_kept");
  args.all_kept = read_tensor(all_kept, "all_kept");
  call(onchip_classify_tiles, &args, current_stream(args.any_kept.device));
}

nb::tuple paged_attention(const nb::tuple& inputs, const nb::dict& options, const nb::tuple& pages, nb::handle out,
                          nb::handle lse) {
  CallArgs cached;
  const PagedArgs args = read_paged(inputs, options, pages, out, lse, cached);
  Memory memory(inputs, options, cached.q.device);
  nb::tuple results = memory.results(cached, out, lse);
  call(onchip_paged_attention_allocating, &args, Memory::workspace, &memory, current_stream(cached.q.device));
  return results;
}

void append_kv(const nb::tuple& tokens, nb::handle k_cache, nb::handle v_cache, const nb::tuple& pages,
               const nb::dict& options, nb::handle q_out) {
  const AppendArgs args = read_append(tokens, k_cache, v_cache, pages, options, q_out);
  call(onchip_append_kv, &args, current_stream(args.k.device));
}

// Parts beyond one call's limit are joined in further rounds, each of which starts from the result so far.
void merge(const nb::list& outs, const nb::list& lses, nb::handle out, nb::handle lse) {
  MergeArgs args;
  args.out = read_tensor(out, "out");
  args.lse = read_tensor(lse, "lse");
  std::vector<onchip_tensor> round_outs, round_lses;
  const size_t parts = std::min(outs.size(), lses.size());
  for (size_t part = 0; part < parts; ++part) {
    round_outs.push_back(read_tensor(outs[part], "outs"));
    round_lses.push_back(read_tensor(lses[part], "lses"));
    if (round_outs.size() < ONCHIP_MAX_MERGE_PARTS && part + 1 < parts) continue;
    args.parts = static_cast<int32_t>(round_outs.size());
    args.outs = round_outs.data();
    args.lses = round_lses.data();
    call(onchip_merge, &args, current_stream(args.out.device));
    round_outs = {args.out};
    round_lses = {args.lse};
  }
}

void precompile(const nb::tuple& inputs, const nb::dict& options, nb::handle out, nb::handle lse,
                nb::handle gradients) {
  const CallArgs forward = read_attention(inputs, options, out, lse);
  call(onchip_attention_precompile, &forward);
  if (gradients.is_none()) return;
  const BackwardArgs args = read_backward(forward, options, nb::cast<nb::tuple>(gradients));
  call(onchip_backward_precompile, &args);
}

void precompile_paged(const nb::tuple& inputs, const nb::dict& options, const nb::tuple& pages, nb::handle out,
                      nb::handle lse) {
  CallArgs cached;
  const PagedArgs args = read_paged(inputs, options, pages, out, lse, cached);
  call(onchip_paged_attention_precompile, &args);
}

nb::dict explanation_of(ExplainArgs& args, nb::handle gpu) {
  args.multiprocessors = nb::cast<int64_t>(gpu.attr("multiprocessors"));
  args.l2_bytes = nb::cast<int64_t>(gpu.attr("l2_bytes"));
  args.flops_per_second = nb::cast<double>(gpu.attr("flops"));
  args.bytes_per_second = nb::cast<double>(gpu.attr("bandwidth"));
  onchip_explanation found;
  onchip_explanation_init(&found);
  call(onchip_explain, &args, &found);
  nb::dict fields;
  fields["flops"] = found.flops;
  fields["least_hbm_bytes"] = found.least_hbm_bytes;
  fields["unfused_hbm_bytes"] = found.unfused_hbm_bytes;
  fields["hbm_bytes"] = found.hbm_bytes;
  fields["predicted_seconds"] = found.seconds;
  fields["kernel"] = found.kernel;
  fields["tile_rows"] = found.tile_rows;
  fields["tile_keys"] = found.tile_keys;
  fields["packed_heads"] = found.packed_heads;
  fields["splits"] = found.splits;
  fields["shared_bytes"] = found.shared_bytes;
  fields["registers"] = found.registers;
  fields["tiles"] = found.tiles;
  fields["waves"] = found.waves;
  fields["padded_waste"] = found.padded_waste;
  fields["masked_waste"] = found.masked_waste;
  fields["last_wave_waste"] = found.last_wave_waste;
  fields["streamed_bytes"] = found.streamed_bytes;
  fields["fits_l2"] = found.fits_l2 != 0;
  return fields;
}

nb::dict explain(const nb::tuple& inputs, const nb::dict& options, nb::handle out, nb::handle lse, nb::handle gradients,
                 nb::handle gpu) {
  const CallArgs forward = read_attention(inputs, options, out, lse);
  ExplainArgs args;
  if (gradients.is_none()) {
    args.attention = &forward;
    return explanation_of(args, gpu);
  }
  const BackwardArgs backward = read_backward(forward, options, nb::cast<nb::tuple>(gradients));
  args.backward = &backward;
  return explanation_of(args, gpu);
}

nb::dict explain_paged(const nb::tuple& inputs, const nb::dict& options, const nb::tuple& pages, nb::handle out,
                       nb::handle gpu) {
  CallArgs cached;
  const PagedArgs paged = read_paged(inputs, options, pages, out, nb::none(), cached);
  ExplainArgs args;
  args.paged = &paged;
  return explanation_of(args, gpu);
}

void probe(int32_t kind, nb::handle data, int32_t rounds, int32_t stride, nb::handle results, uintptr_t stream) {
  ProbeArgs args;
  args.kind = kind;
  args.rounds = rounds;
  args.stride = stride;
  args.data = read_tensor(data, "data");
  args.results = read_tensor(results, "results");
  call(onchip_probe, &args, reinterpret_cast<void*>(stream));
}

bool is_readable(nb::handle source) {
  const onchip_tensor tensor = read_tensor(source, "tensor");
  return onchip_tensor_is_readable(&tensor) != 0;
}

// Paths need not be valid UTF-8.
nb::object decoded(const char* text) { return nb::steal(PyUnicode_DecodeFSDefault(text)); }

nb::dict info() {
  onchip_info found;
  onchip_info_init(&found);
  call(onchip_get_info, &found);
  nb::list gpus;
  for (int ordinal = 0; ordinal < found.gpu_count; ++ordinal) {
    const onchip_gpu_info& gpu = found.gpus[ordinal];
    gpus.append(
        nb::make_tuple(gpu.name, gpu.compute_major, gpu.compute_minor, gpu.multiprocessors, gpu.supported != 0));
  }
  nb::dict fields;
  fields["cpu_instruction_set"] = found.cpu_instruction_set;
  fields["cpu_threads"] = found.cpu_threads;
  fields["driver_version"] = found.driver_version;
  fields["driver_problem"] = decoded(found.driver_problem);
  fields["gpus"] = gpus;
  fields["nvrtc_version"] = found.nvrtc_version;
  fields["nvrtc_path"] = decoded(found.nvrtc_path);
  fields["nvrtc_problem"] = decoded(found.nvrtc_problem);
  fields["cache_directory"] = decoded(found.cache_directory);
  return fields;
}

nb::object gpu_memory(int32_t device) {
  onchip_gpu_memory found;
  onchip_gpu_memory_init(&found);
  call(onchip_get_gpu_memory, device, &found);
  return nb::make_tuple(found.bytes, found.l2_bytes, found.bytes_per_second);
}

void add_nvrtc_directory(const nb::bytes& directory) { call(onchip_add_nvrtc_directory, directory.c_str()); }

}  // namespace
}  // namespace onchip::python

NB_MODULE(_core, module) {
  using namespace onchip::python;
  using namespace nb::literals;

  unreadable_layout_error = PyErr_NewException("onchip._core.UnreadableLayoutError", PyExc_ValueError, nullptr);
  module.attr("UnreadableLayoutError") = nb::handle(unreadable_layout_error);
  module.attr("MAX_MERGE_PARTS") = ONCHIP_MAX_MERGE_PARTS;
  module.attr("MAX_FUNCTION_NODES") = ONCHIP_MAX_FUNCTION_NODES;
  module.attr("MAX_FUNCTION_TENSORS") = ONCHIP_MAX_FUNCTION_TENSORS;
  module.attr("VERSION") = onchip_version();

  module.def("route", [](const nb::tuple& tensors) { return static_cast<int>(route(tensors)); });
  module.def("attention", attention, "inputs"_a, "options"_a, "out"_a, "lse"_a.none());
  module.def("backward", backward, "inputs"_a, "options"_a, "out"_a, "lse"_a, "gradients"_a, "shard"_a, "accumulate"_a);
  module.def("quantized_bytes", quantized_bytes, "inputs"_a, "options"_a);
  module.def("quantize", quantize, "inputs"_a, "options"_a, "q_out"_a, "k_out"_a, "v_out"_a);
  module.def("prepared_mask_bytes", prepared_mask_bytes, "mask"_a);
  module.def("prepare_mask", prepare_mask, "mask"_a, "prepared"_a);
  module.def("classify_tiles", classify_tiles, "form"_a, "q_len"_a, "kv_len"_a, "tile"_a, "any_kept"_a, "all_kept"_a);
  module.def("paged_attention", paged_attention, "inputs"_a, "options"_a, "pages"_a, "out"_a, "lse"_a.none());
  module.def("append_kv", append_kv, "tokens"_a, "k_cache"_a, "v_cache"_a.none(), "pages"_a, "options"_a,
             "q_out"_a.none());
  module.def("merge", merge, "outs"_a, "lses"_a, "out"_a, "lse"_a);
  module.def("precompile", precompile, "inputs"_a, "options"_a, "out"_a, "lse"_a, "gradients"_a.none());
  module.def("precompile_paged", precompile_paged, "inputs"_a, "options"_a, "pages"_a, "out"_a, "lse"_a);
  module.def("explain", explain, "inputs"_a, "options"_a, "out"_a, "lse"_a.none(), "gradients"_a.none(), "gpu"_a);
  module.def("explain_paged", explain_paged, "inputs"_a, "options"_a, "pages"_a, "out"_a, "gpu"_a);
  module.def("probe", probe, "kind"_a, "data"_a, "rounds"_a, "stride"_a, "results"_a, "stream"_a);
  module.def("is_readable", is_readable, "tensor"_a);
  module.def("info", info);
  module.def("gpu_memory", gpu_memory);
  module.def("add_nvrtc_directory", add_nvrtc_directory, "directory"_a);
}
