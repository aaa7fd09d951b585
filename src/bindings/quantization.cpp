#include "bindings/quantization.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "base/machine.h"
#include "bindings/conversions.h"
#include "bindings/gil.h"
#include "engine/engine.h"
#include "quantize/divergence.h"
#include "quantize/job.h"

namespace tailrace::bindings {
namespace {

using Logits = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

Packing packing_named(const std::string& name) {
  if (name == "awq") return Packing::awq;
  if (name == "gptq") return Packing::gptq;
  if (name == "unrounded") return Packing::none;
  throw InvalidArgumentError(concat("The format is '", name, "'. Set it to 'awq' or 'gptq'."));
}

void open_job(QuantizationJob* self, const std::filesystem::path& source, const EngineOptions& options,
              const std::string& format, int group_size, bool symmetric) {
  const auto settled = std::make_unique<const EngineOptions>(options);
  const Recipe recipe{packing_named(format), group_size, symmetric,
                      options.dtype == "bfloat16" ? DType::bf16 : DType::f16};
  const GilRelease released;
  new (self) QuantizationJob(source, *settled, recipe);
}

void run_job(QuantizationJob& job, const std::vector<Request>& samples, const std::filesystem::path& folder,
             nb::handle layer_done) {
  GilRelease released;
  const auto let_ctrl_c_through = [&] {
    released.call_with_gil([] {
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    });
  };
  const auto report = [&](int layers, bool resumed) { released.call_with_gil([&] { layer_done(layers, resumed); }); };
  job.run(samples, folder, {let_ctrl_c_through, report});
}

std::pair<std::vector<double>, int> divergences(const Logits& first, const Logits& second) {
  // Vocabularies are padded to different sizes.
  const std::size_t tokens = std::min(first.shape(1), second.shape(1));
  if (first.shape(0) != second.shape(0) || tokens == 0) throw InvalidArgumentError("The logits' shapes do not agree.");
  const GilRelease released;
  std::vector<double> kls;
  int agreements = 0;
  for (std::size_t row = 0; row < first.shape(0); ++row) {
    const Divergence found =
        divergence({first.data() + row * first.shape(1), tokens}, {second.data() + row * second.shape(1), tokens});
    kls.push_back(found.kl);
    agreements += found.same_best ? 1 : 0;
  }
  return {kls, agreements};
}

}  // namespace

void bind_quantization(nb::module_& module) {
  using Job = QuantizationJob;
  nb::class_<Job>(module, "QuantizationJob")
      .def("__init__", open_job, nb::arg("source"), nb::arg("options"), nb::arg("format"), nb::arg("group_size"),
           nb::arg("symmetric"))
      .def_prop_ro("family", [](const Job& self) { return self.model().family; })
      .def_prop_ro("variant", [](const Job& self) { return self.model().variant; })
      .def_prop_ro("layers", [](const Job& self) { return self.model().decoder.layers.size(); })
      .def_prop_ro("context_limit", [](const Job& self) { return self.model().context_limit; })
      .def_prop_ro("vision", [](const Job& self) { return vision_info(self.model(), {}); })
      .def_prop_ro("is_on_cpu", [](const Job& self) { return self.devices().is_cpu; })
      .def_prop_ro("notices", [](const Job& self) { return to_texts(self.devices().notices); })
      .def_prop_ro("warnings", [](const Job& self) { return to_texts(self.devices().warnings); })
      .def_prop_ro("output_bytes", &Job::output_bytes)
      .def_prop_ro("kept_modules", &Job::kept_modules)
      .def("check", &Job::check, nb::arg("sample"))
      .def("check_room", &Job::check_room, nb::arg("tokens"))
      .def("run", run_job, nb::arg("samples"), nb::arg("folder"), nb::arg("layer_done"),
           nb::sig("def run(self, samples: collections.abc.Sequence[Request], folder: str, "
                   "layer_done: collections.abc.Callable[[int, bool], None]) -> None"),
           "Resumes from what an equal run left in `folder`. `layer_done` gets the count of finished layers, and "
           "whether the last came from that run.");
  module.def("available_memory", [] { return available_memory(); });
  module.def("divergences", divergences, nb::arg("first"), nb::arg("second"),
             "KL(first || second) for each row of logits, and the count of rows whose best tokens agree.");
}

}  // namespace tailrace::bindings
