#include "bindings/inspection.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "bindings/conversions.h"
#include "bindings/gil.h"
#include "checkpoint/config.h"
#include "engine/inspection.h"

namespace tailrace::bindings {
namespace {

std::optional<std::string> decode_in_python(std::string_view bytes) {
  const nb::gil_scoped_acquire held;
  const nb::object decode = nb::module_::import_("tailrace.text.files").attr("decode_text");
  try {
    return nb::cast<std::string>(decode(nb::bytes(bytes.data(), bytes.size())));
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_UnicodeError)) throw;
    return {};
  }
}

}  // namespace

void bind_inspection(nb::module_& module) {
  set_text_decoder(decode_in_python);

  nb::class_<RankMemory> rank(module, "RankMemory");
  rank.def_ro("free_bytes", &RankMemory::free_bytes)
      .def_ro("weight_bytes", &RankMemory::weight_bytes)
      .def_ro("step_bytes", &RankMemory::step_bytes)
      .def_ro("cache_bytes", &RankMemory::cache_bytes);
  def_text(rank, "device", &RankMemory::device);

  nb::class_<Inspection> found(module, "Inspection");
  found.def_ro("family", &Inspection::family)
      .def_ro("variant", &Inspection::variant)
      .def_ro("model_format", &Inspection::model_format)
      .def_ro("dtype", &Inspection::dtype)
      .def_ro("context_limit", &Inspection::context_limit)
      .def_ro("ranks", &Inspection::ranks)
      .def_ro("cache_tokens", &Inspection::cache_tokens)
      .def_ro("host_cache_bytes", &Inspection::host_cache_bytes)
      .def_ro("host_cache_tokens", &Inspection::host_cache_tokens)
      .def_ro("session_len", &Inspection::session_len)
      .def_ro("max_batch_size", &Inspection::max_batch_size)
      .def_ro("speculation", &Inspection::speculation)
      .def_ro("drafter_bytes", &Inspection::drafter_bytes)
      .def_prop_ro("notes", [](const Inspection& self) { return to_texts(self.notes); })
      .def_prop_ro("problems", [](const Inspection& self) { return to_texts(self.problems); });
  def_text(found, "misfit", &Inspection::misfit);

  module.def(
      "inspect",
      [](const std::filesystem::path& folder, const EngineOptions& options, std::size_t gpu_bytes) {
        const auto settled = std::make_unique<const EngineOptions>(options);
        const GilRelease released;
        return inspect(folder, *settled, gpu_bytes);
      },
      nb::arg("folder"), nb::arg("options"), nb::arg("gpu_bytes"));
}

}  // namespace tailrace::bindings
