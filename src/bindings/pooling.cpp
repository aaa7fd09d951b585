#include "bindings/pooling.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <charconv>

#include "bindings/engines.h"
#include "bindings/requests.h"
#include "engine/pooling/pooling_engine.h"
#include "engine/pooling/pooling_plan.h"

namespace tailrace::bindings {
namespace {

using OwnedEngine = InProcess<PoolingEngine>;
using Vectors = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;

void append_base64(std::string& text, std::span<const std::byte> bytes) {
  constexpr std::string_view kDigits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  const std::size_t start = text.size();
  text.resize(start + (bytes.size() + 2) / 3 * 4);
  char* next = text.data() + start;
  const auto byte_at = [&](std::size_t at) { return at < bytes.size() ? std::to_integer<unsigned>(bytes[at]) : 0U; };
  for (std::size_t first = 0; first < bytes.size(); first += 3) {
    const unsigned bits = byte_at(first) << 16U | byte_at(first + 1) << 8U | byte_at(first + 2);
    for (const unsigned shift : {18U, 12U, 6U, 0U}) *next++ = kDigits[bits >> shift & 63U];
  }
  const std::size_t spare = (3 - bytes.size() % 3) % 3;
  std::fill_n(next - spare, spare, '=');
}

/// Each has the fewest digits that give it back, and is never written as an integer.
void append_numbers(std::string& text, std::span<const float> values) {
  std::array<char, 32> digits{};
  for (const float value : values) {
    const std::string_view number(digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr);
    text += number;
    text += number.find_first_of(".e") == std::string_view::npos ? ".0," : ",";
  }
  if (!values.empty()) text.pop_back();
}

nb::bytes vectors_json(const Vectors& vectors, const std::string& kind, const std::string& key, bool base64) {
  std::string text = "[";
  {
    const GilRelease released;
    const std::string middle = concat(R"(,"object":")", kind, R"(",")", key, R"(":)", base64 ? '"' : '[');
    text.reserve(vectors.size() * (base64 ? 6 : 13) + vectors.shape(0) * (middle.size() + 20));
    for (std::size_t row = 0; row < vectors.shape(0); ++row) {
      const std::span values(vectors.data() + row * vectors.shape(1), vectors.shape(1));
      text += row == 0 ? R"({"index":)" : R"(,{"index":)";
      text += std::to_string(row);
      text += middle;
      if (base64) {
        append_base64(text, std::as_bytes(values));
      } else {
        append_numbers(text, values);
      }
      text += base64 ? "\"}" : "]}";
    }
    text += ']';
  }
  return nb::bytes(text.data(), text.size());
}

void bind_recipe(nb::module_& module) {
  nb::enum_<Pooling>(module, "Pooling")
      .value("first", Pooling::first)
      .value("last", Pooling::last)
      .value("mean", Pooling::mean)
      .value("root_mean", Pooling::root_mean)
      .value("weighted_mean", Pooling::weighted_mean)
      .value("max", Pooling::max);
  nb::enum_<HeadActivation>(module, "HeadActivation")
      .value("none", HeadActivation::none)
      .value("tanh", HeadActivation::tanh)
      .value("relu", HeadActivation::relu)
      .value("gelu", HeadActivation::gelu)
      .value("sigmoid", HeadActivation::sigmoid);
  nb::class_<PoolingRecipe>(module, "PoolingRecipe")
      .def(nb::init<>())
      .def_rw("poolings", &PoolingRecipe::poolings)
      .def_rw("classifies", &PoolingRecipe::classifies)
      .def_rw("scored_tokens", &PoolingRecipe::scored_tokens)
      .def_rw("unpooled_token", &PoolingRecipe::unpooled_token)
      .def_rw("usual_length", &PoolingRecipe::usual_length)
      .def(
          "add_dense",
          [](PoolingRecipe& self, const std::filesystem::path& folder, HeadActivation activation, bool adds_input) {
            self.dense.push_back({folder, activation, adds_input});
          },
          nb::arg("folder"), nb::arg("activation"), nb::arg("adds_input"));
}

void open_pooling_engine(OwnedEngine* self, const std::filesystem::path& folder, const EngineOptions& options,
                         const PoolingRecipe& recipe, nb::handle progress) {
  // Another thread may change Python's objects while the GIL is released.
  const auto settled = std::make_unique<const std::pair<EngineOptions, PoolingRecipe>>(options, recipe);
  GilRelease released;
  new (self) OwnedEngine(PoolingEngine::open(folder, settled->first, settled->second, report_to(progress, released)));
}

Inspection inspect_settled(const std::filesystem::path& folder, const EngineOptions& options,
                           const PoolingRecipe& recipe, std::size_t gpu_bytes) {
  const auto settled = std::make_unique<const std::pair<EngineOptions, PoolingRecipe>>(options, recipe);
  const GilRelease released;
  return inspect_pooling(folder, settled->first, settled->second, gpu_bytes);
}

std::vector<ShapedUpdate> poll_vectors(const OwnedEngine& engine, double timeout_seconds, std::size_t /*most_listed*/) {
  const GilRelease released;
  std::vector<ShapedUpdate> updates;
  for (Update& update : engine->poll(std::chrono::duration<double>(timeout_seconds))) {
    updates.push_back({std::move(update), 0, engine->width()});
  }
  return updates;
}

}  // namespace

void bind_pooling(nb::module_& module) {
  bind_recipe(module);
  nb::class_<PoolingRequest>(module, "PoolingRequest")
      .def(
          "__init__",
          [](PoolingRequest* self, std::vector<std::vector<std::int32_t>> texts, std::vector<int> second_starts,
             int prompt_tokens) {
            new (self) PoolingRequest{std::move(texts), std::move(second_starts), prompt_tokens};
          },
          nb::arg("texts"), nb::arg("second_starts"), nb::arg("prompt_tokens"));
  nb::class_<OwnedEngine>(module, "PoolingEngine")
      .def("__init__", open_pooling_engine, nb::arg("folder"), nb::arg("options"), nb::arg("recipe"),
           nb::arg("progress").none(),
           nb::sig("def __init__(self, folder: str, options: EngineOptions, recipe: PoolingRecipe, "
                   "progress: collections.abc.Callable[[int, int], None] | None) -> None"),
           "As Engine, for a model that gives a vector for each text.")
      .def_prop_ro("info", [](const OwnedEngine& self) { return self->info(); })
      .def_prop_ro("width", [](const OwnedEngine& self) { return self->width(); })
      .def("stats", [](const OwnedEngine& self) { return self->stats(); })
      .def("step_sizes", [](const OwnedEngine& self) { return self->step_sizes(); })
      .def(
          "submit",
          [](const OwnedEngine& self, std::vector<PoolingRequest> requests) {
            return self->submit(std::move(requests));
          },
          nb::arg("requests"), "Each ends with one update, whose `hidden_states` are the vectors.")
      .def(
          "cancel", [](const OwnedEngine& self, RequestId id) { self->cancel(id); }, nb::arg("request_id"))
      .def("poll", poll_vectors, nb::arg("timeout_seconds"), nb::arg("most_listed") = 0)
      .def(
          "close", [](const OwnedEngine& self) { self->close(); }, nb::call_guard<GilRelease>());
  module.def("inspect_pooling", inspect_settled, nb::arg("folder"), nb::arg("options"), nb::arg("recipe"),
             nb::arg("gpu_bytes"));
  module.def("vectors_json", vectors_json, nb::arg("vectors"), nb::arg("kind"), nb::arg("key"), nb::arg("base64"),
             nb::sig("def vectors_json(vectors: numpy.typing.NDArray[numpy.float32], kind: str, key: str, "
                     "base64: bool) -> bytes"),
             "OpenAI's list of finite vectors, each under `key` in an object of that kind. Made without the GIL.");
}

}  // namespace tailrace::bindings
