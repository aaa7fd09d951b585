#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "backends/device_choice.h"
#include "bindings/conversions.h"
#include "bindings/engines.h"
#include "bindings/gil.h"
#include "bindings/grammars.h"
#include "bindings/inspection.h"
#include "bindings/live_model.h"
#include "bindings/pooling.h"
#include "bindings/quantization.h"
#include "bindings/requests.h"
#include "engine/engine.h"
#include "engine/nodes/node.h"

namespace tailrace::bindings {
namespace {

using Paths = std::vector<std::filesystem::path>;
using WithoutGil = nb::call_guard<GilRelease>;

/// The translator added last is tried first, so a base comes before its kinds.
template <typename Kind>
nb::handle bind_error(nb::module_& module, const char* name, nb::handle bases) {
  nb::object type = checked(PyErr_NewException(concat("tailrace.", name).c_str(), bases.ptr(), nullptr));
  module.attr(name) = type;
  nb::register_exception_translator(
      [](const std::exception_ptr& thrown, void* python_type) {
        try {
          std::rethrow_exception(thrown);
        } catch (const Kind& error) {
          PyErr_SetObject(static_cast<PyObject*>(python_type), to_text(error.what()).ptr());
        }
      },
      type.ptr());
  return type.release();
}

void bind_errors(nb::module_& module) {
  const nb::handle base = bind_error<Error>(module, "TailraceError", PyExc_RuntimeError);
  bind_error<CheckpointError>(module, "CheckpointError", base);
  bind_error<InvalidArgumentError>(module, "InvalidArgumentError", nb::make_tuple(base, nb::handle(PyExc_ValueError)));
  bind_error<OutOfMemoryError>(module, "OutOfMemoryError", base);
  bind_error<DeviceError>(module, "DeviceError", base);
}

void bind_hardware(nb::module_& module) {
  using cuda::Gpu;
  using cuda::Survey;
  nb::class_<Gpu> gpu(module, "Gpu");
  gpu.def_ro("index", &Gpu::index)
      .def_ro("compute_capability", &Gpu::compute_capability)
      .def_ro("total_bytes", &Gpu::total_bytes)
      .def_ro("kernel_paths", &Gpu::kernel_paths);
  def_text<Gpu>(gpu, "name", &Gpu::name);
  def_text(gpu, "problem", &Gpu::problem);

  nb::class_<Survey> survey(module, "Survey");
  survey.def_ro("gpus", &Survey::gpus);
  def_text(survey, "build_version", &Survey::build_version);
  def_text(survey, "driver_needed", &Survey::driver_needed);
  def_text(survey, "driver_version", &Survey::driver_version);
  def_text(survey, "cublas_path", &Survey::cublas_path);
  def_text(survey, "problem", &Survey::problem);

  module.def(
      "survey_cuda",
      [](const Paths& folders) {
        return cuda::survey({folders.begin(), folders.end()});
      },
      nb::arg("library_folders"), WithoutGil());
  module.def("cpu_kernel_paths", cpu::kernel_paths, "Those that this processor runs, best first.");
  module.def("default_thread_count", cpu::default_thread_count);
}

void def_integer(nb::class_<EngineOptions>& type, const char* name, int EngineOptions::*field) {
  def_converted(
      type, name, "int", [field](const EngineOptions& self) { return self.*field; },
      [name, field](EngineOptions& self, nb::handle integer) {
        const Narrowed narrowed = narrow(integer);
        if (!narrowed.exact) throw InvalidArgumentError(out_of_range(name, integer));
        self.*field = narrowed.value;
      });
}

nb::typed<nb::dict, nb::str, nb::str> adapters_of(const EngineOptions& options) {
  nb::typed<nb::dict, nb::str, nb::str> folders;
  for (const auto& [name, folder] : options.adapters) folders[to_text(name)] = to_text(folder);
  return folders;
}

void set_adapters(EngineOptions& options, const nb::dict& folders) {
  options.adapters.clear();
  for (const auto [name, folder] : folders) {
    options.adapters[from_text(nb::str(name))] = nb::cast<std::filesystem::path>(folder).string();
  }
}

void bind_options(nb::module_& module) {
  nb::class_<EngineOptions> type(module, "EngineOptions");
  type.def(nb::init<>())
      .def_prop_rw(
          "nnodes", [](const EngineOptions& self) { return self.nodes.count; },
          [](EngineOptions& self, int count) { self.nodes.count = count; })
      .def_prop_rw(
          "node_rank", [](const EngineOptions& self) { return self.nodes.rank; },
          [](EngineOptions& self, int rank) { self.nodes.rank = rank; })
      .def_prop_rw(
          "dist_init_addr", [](const EngineOptions& self) { return to_text(self.nodes.address); },
          [](EngineOptions& self, const nb::str& address) { self.nodes.address = from_text(address); })
      .def_rw("devices", &EngineOptions::devices)
      .def_rw("rope_scaling_factor", &EngineOptions::rope_scaling_factor)
      .def_rw("cache_max_entry_count", &EngineOptions::cache_max_entry_count)
      .def_rw("host_cache_gb", &EngineOptions::host_cache_gb)
      .def_rw("enable_prefix_caching", &EngineOptions::enable_prefix_caching)
      .def_rw("batch_invariant", &EngineOptions::batch_invariant)
      .def_rw("mask_wait_seconds", &EngineOptions::mask_wait_seconds)
      .def_rw("round_drafter", &EngineOptions::round_drafter)
      .def_rw("lookup_overrules", &EngineOptions::lookup_overrules)
      .def_rw("fixed_drafts", &EngineOptions::fixed_drafts)
      .def_rw("enable_return_routed_experts", &EngineOptions::enable_return_routed_experts)
      .def_rw("head_shortlist", &EngineOptions::head_shortlist)
      .def_rw("language_model_only", &EngineOptions::language_model_only)
      .def_prop_rw(
          "library_folders", [](const EngineOptions& self) { return to_texts(self.library_folders); },
          [](EngineOptions& self, const Paths& folders) {
            self.library_folders = {folders.begin(), folders.end()};
          });
  def_converted(type, "adapters", "dict[str, pathlib.Path]", adapters_of, set_adapters);
  def_writable_text(type, "device", &EngineOptions::device);
  def_writable_text(type, "dtype", &EngineOptions::dtype);
  def_writable_text(type, "model_format", &EngineOptions::model_format);
  def_writable_text(type, "config_overrides", &EngineOptions::config_overrides);
  def_writable_text(type, "activations", &EngineOptions::activations);
  def_writable_text(type, "speculative_method", &EngineOptions::speculative_method);
  def_converted(
      type, "speculative_model", "str", [](const EngineOptions& self) { return to_text(self.speculative_model); },
      [](EngineOptions& self, const std::filesystem::path& folder) { self.speculative_model = folder.string(); });
  def_integer(type, "num_speculative_tokens", &EngineOptions::num_speculative_tokens);
  def_integer(type, "dflash_block_size", &EngineOptions::dflash_block_size);
  def_integer(type, "quant_policy", &EngineOptions::quant_policy);
  def_integer(type, "tp", &EngineOptions::tp);
  def_integer(type, "ep", &EngineOptions::ep);
  def_integer(type, "num_threads", &EngineOptions::num_threads);
  def_integer(type, "session_len", &EngineOptions::session_len);
  def_integer(type, "max_batch_size", &EngineOptions::max_batch_size);
  def_integer(type, "max_prefill_token_num", &EngineOptions::max_prefill_token_num);
  def_integer(type, "max_tile_batch", &EngineOptions::max_tile_batch);
  def_integer(type, "tile_cache_size", &EngineOptions::tile_cache_size);
}

std::int64_t image_rows(const VisionInfo& vision, int columns, int rows) {
  const TileGrid grid{columns, rows};
  if (columns < 1 || rows < 1 || grid.tiles() > kMaxSessionLength) {
    throw InvalidArgumentError(
        concat("An image has ", columns, " x ", rows, " tiles. Give it from 1 to ", kMaxSessionLength, "."));
  }
  return vision.layout.rows(grid);
}

void bind_vision_info(nb::module_& module) {
  nb::class_<VisionInfo>(module, "VisionInfo")
      .def_ro("dtype", &VisionInfo::dtype)
      .def_prop_ro("tile_size", [](const VisionInfo& self) { return self.layout.tile_size; })
      .def_prop_ro("tile_rows", [](const VisionInfo& self) { return self.layout.tile_rows(); })
      .def_prop_ro("frames", [](const VisionInfo& self) { return self.layout.frames; })
      .def_prop_ro("ticks_per_second", [](const VisionInfo& self) { return self.layout.ticks_per_second; })
      .def_prop_ro("min_dynamic_patch", [](const VisionInfo& self) { return self.tiling.min_tiles; })
      .def_prop_ro("max_dynamic_patch", [](const VisionInfo& self) { return self.tiling.max_tiles; })
      .def_prop_ro("use_thumbnail", [](const VisionInfo& self) { return self.tiling.thumbnail; })
      .def_prop_ro("max_picture_tiles", [](const VisionInfo& self) { return self.limits.picture_area; })
      .def_prop_ro("max_tile_batch", [](const VisionInfo& self) { return self.limits.batch; })
      .def_prop_ro("tile_cache_size", [](const VisionInfo& self) { return self.limits.slots; })
      .def("image_rows", image_rows, nb::arg("columns"), nb::arg("rows"),
           "The prompt's tokens that a picture of so many tiles across and down fills.");
}

void bind_reports(nb::module_& module) {
  nb::class_<EngineInfo> info(module, "EngineInfo");
  info.def_ro("family", &EngineInfo::family)
      .def_ro("variant", &EngineInfo::variant)
      .def_ro("vision", &EngineInfo::vision)
      .def_ro("model_format", &EngineInfo::model_format)
      .def_ro("dtype", &EngineInfo::dtype)
      .def_ro("vocab_size", &EngineInfo::vocab_size)
      .def_ro("hidden_size", &EngineInfo::hidden_size)
      .def_ro("session_len", &EngineInfo::session_len)
      .def_ro("context_limit", &EngineInfo::context_limit)
      .def_ro("max_batch_size", &EngineInfo::max_batch_size)
      .def_ro("rank_weight_bytes", &EngineInfo::rank_weight_bytes)
      .def_ro("weight_bytes", &EngineInfo::weight_bytes)
      .def_ro("cache_bytes", &EngineInfo::cache_bytes)
      .def_ro("cache_tokens", &EngineInfo::cache_tokens)
      .def_ro("host_cache_bytes", &EngineInfo::host_cache_bytes)
      .def_ro("host_cache_tokens", &EngineInfo::host_cache_tokens)
      .def_ro("speculation", &EngineInfo::speculation)
      .def_ro("max_drafts", &EngineInfo::max_drafts)
      .def_prop_ro("notices", [](const EngineInfo& self) { return to_texts(self.notices); })
      .def_prop_ro("warnings", [](const EngineInfo& self) { return to_texts(self.warnings); });
  def_text(info, "device", &EngineInfo::device);

  nb::class_<EngineStats> stats(module, "EngineStats");
  stats.def_ro("running", &EngineStats::running)
      .def_ro("waiting", &EngineStats::waiting)
      .def_ro("pages_in_use", &EngineStats::pages_in_use)
      .def_ro("pages_cached", &EngineStats::pages_cached)
      .def_ro("pages", &EngineStats::pages)
      .def_ro("device_hit_tokens", &EngineStats::device_hit_tokens)
      .def_ro("host_hit_tokens", &EngineStats::host_hit_tokens)
      .def_ro("host_pages", &EngineStats::host_pages)
      .def_ro("host_pages_cached", &EngineStats::host_pages_cached)
      .def_ro("host_pages_stored", &EngineStats::host_pages_stored)
      .def_ro("host_pages_loaded", &EngineStats::host_pages_loaded)
      .def_ro("failed_transfers", &EngineStats::failed_transfers)
      .def_ro("steps", &EngineStats::steps)
      .def_ro("preemptions", &EngineStats::preemptions)
      .def_ro("late_masks", &EngineStats::late_masks)
      .def_ro("draft_rounds", &EngineStats::draft_rounds)
      .def_ro("draft_tokens", &EngineStats::draft_tokens)
      .def_ro("accepted_drafts", &EngineStats::accepted_drafts)
      .def_ro("accepted_by_position", &EngineStats::accepted_by_position)
      .def_ro("tiles_encoded", &EngineStats::tiles_encoded)
      .def_ro("tiles_reused", &EngineStats::tiles_reused);
  def_text(stats, "fault", &EngineStats::fault);
}

using ProcessEngine = InProcess<Engine>;

void open_engine(ProcessEngine* self, const std::filesystem::path& folder, const EngineOptions& options,
                 nb::handle progress) {
  // Another thread may change Python's object while the GIL is released.
  const auto settled = std::make_unique<const EngineOptions>(options);
  GilRelease released;
  new (self) ProcessEngine(Engine::open(folder, *settled, report_to(progress, released)));
}

void follow(const std::filesystem::path& folder, const EngineOptions& options, nb::handle progress,
            nb::handle announce) {
  const auto settled = std::make_unique<const EngineOptions>(options);
  GilRelease released;
  follow_node(folder, *settled, report_to(progress, released), [&](const auto& notices, const auto& warnings) {
    released.call_with_gil([&] { announce(to_texts(notices), to_texts(warnings)); });
  });
}

std::vector<RequestId> submit(const ProcessEngine& engine, std::vector<Request> requests) {
  const GilRelease released;
  return engine->submit(std::move(requests));
}

std::vector<ShapedUpdate> poll(const ProcessEngine& engine, double timeout_seconds, std::size_t most_listed) {
  const GilRelease released;
  std::vector<ShapedUpdate> updates;
  for (Update& update : engine->poll(std::chrono::duration<double>(timeout_seconds), most_listed)) {
    const EngineInfo& info = engine->info();
    updates.push_back({std::move(update), info.vocab_size, info.hidden_size, info.draft_vocab_size,
                       static_cast<std::size_t>(info.routes.layers), static_cast<std::size_t>(info.routes.chosen)});
  }
  return updates;
}

void supply_logits(const ProcessEngine& engine, RequestId id,
                   const nb::ndarray<const float, nb::ndim<1>, nb::c_contig, nb::device::cpu>& logits) {
  engine->supply_logits(id, {logits.data(), logits.data() + logits.size()});
}

void bind_engine(nb::module_& module) {
  module.def(
      "follow", follow, nb::arg("folder"), nb::arg("options"), nb::arg("progress"), nb::arg("announce"),
      nb::sig("def follow(folder: str, options: EngineOptions, progress: collections.abc.Callable[[int, int], None], "
              "announce: collections.abc.Callable[[list[str], list[str]], None]) -> None"),
      "A node above 0: loads, announces its notices and warnings, and runs node 0's steps until that closes.");
  nb::class_<ProcessEngine>(module, "Engine")
      .def("__init__", open_engine, nb::arg("folder"), nb::arg("options"), nb::arg("progress").none(),
           nb::sig("def __init__(self, folder: str, options: EngineOptions, "
                   "progress: collections.abc.Callable[[int, int], None] | None) -> None"),
           "Loads without the GIL. `progress` gets bytes read and bytes in all; what it raises ends the load.")
      .def_prop_ro("info", [](const ProcessEngine& self) { return self->info(); })
      .def("stats", [](const ProcessEngine& self) { return self->stats(); })
      .def("step_sizes", [](const ProcessEngine& self) { return self->step_sizes(); })
      .def(
          "set_unused_ids",
          [](const ProcessEngine& self, std::vector<std::int32_t> ids) { self->set_unused_ids(std::move(ids)); },
          nb::arg("ids"))
      .def("submit", submit, nb::arg("requests"),
           "Queues them together. Each, even a bad one, ends with exactly one update that has a finish reason.")
      .def(
          "cancel", [](const ProcessEngine& self, RequestId id) { self->cancel(id); }, nb::arg("request_id"))
      .def("supply_logits", supply_logits, nb::arg("request_id"), nb::arg("logits"),
           nb::sig("def supply_logits(self, request_id: int, logits: numpy.typing.NDArray[numpy.float32]) -> None"))
      .def("poll", poll, nb::arg("timeout_seconds"), nb::arg("most_listed") = 0,
           "Waits without the GIL for updates, at most one a request. Empty after the timeout, or once closed.\n"
           "With `most_listed`, the top logprobs have about that many entries in all, and the rest come later.")
      .def("refusal", [](const ProcessEngine& self) { return to_text(self->refusal()); })
      .def_prop_ro(
          "live_model", [](const ProcessEngine& self) { return &self->live_model(); },
          nb::rv_policy::reference_internal)
      .def(
          "close", [](const ProcessEngine& self) { self->close(); }, WithoutGil());
}

}  // namespace
}  // namespace tailrace::bindings

// NOLINTNEXTLINE(performance-unnecessary-value-param)
NB_MODULE(_core, module) {
  using namespace tailrace::bindings;
  // A script that exits with its pipeline open has leaked nothing worth a report.
  nb::set_leak_warnings(false);
  bind_errors(module);
  bind_hardware(module);
  bind_options(module);
  bind_vision_info(module);
  bind_reports(module);
  bind_grammars(module);
  bind_requests(module);
  bind_live_model(module);
  bind_engine(module);
  bind_inspection(module);
  bind_pooling(module);
  bind_quantization(module);
}
