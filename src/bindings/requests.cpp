#include "bindings/requests.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "bindings/conversions.h"
#include "bindings/gil.h"
#include "bindings/grammars.h"

namespace tailrace::bindings {
namespace {

// Each in its enumeration's order.
constexpr std::array<const char*, 3> kOutputRows = {"none", "generation", "all"};
constexpr std::array<const char*, 6> kFinishReasons = {nullptr, "stop", "length", "abort", "error", "complete"};
constexpr std::array<const char*, 5> kErrorCodes = {"", "invalid_request", "context_length_exceeded", "internal_error",
                                                    "engine_unavailable"};

// A value that no field can hold fails its own request later, like any other bad value, rather than the whole call.
int exact_integer(Request& request, const char* name, nb::handle integer) {
  const Narrowed narrowed = narrow(integer);
  if (!narrowed.exact) request.problem = out_of_range(name, integer);
  return narrowed.value;
}

/// For a limit, to which all large values mean the same.
void def_limit(nb::class_<Request>& type, const char* name, int Request::*field) {
  def_converted(
      type, name, "int", [field](const Request& self) { return self.*field; },
      [name, field](Request& self, nb::handle integer) {
        const int nearest = narrow(integer).value;
        self.*field = nearest > 0 ? nearest : exact_integer(self, name, integer);
      });
}

void def_tokens(nb::class_<Request>& type, const char* name, std::vector<std::int32_t> Request::*field) {
  def_converted(
      type, name, "collections.abc.Iterable[int]", [field](const Request& self) { return self.*field; },
      [name, field](Request& self, nb::handle ids) {
        std::vector<std::int32_t> tokens;
        tokens.reserve(nb::len_hint(ids));
        for (const nb::handle id : ids) tokens.push_back(exact_integer(self, name, id));
        self.*field = std::move(tokens);
      });
}

void def_output_rows(nb::class_<Request>& type, const char* name, OutputRows Request::*field) {
  def_converted(
      type, name, "typing.Literal['none', 'generation', 'all']",
      [field](const Request& self) { return kOutputRows[static_cast<std::size_t>(self.*field)]; },
      [name, field](Request& self, const nb::str& text) {
        const std::string wanted = from_text(text);
        const auto* found = std::find(kOutputRows.begin(), kOutputRows.end(), wanted);
        if (found == kOutputRows.end()) {
          self.problem = concat(name, " is '", wanted, "'. Set it to 'generation' or 'all', or leave it unset.");
        } else {
          self.*field = static_cast<OutputRows>(found - kOutputRows.begin());
        }
      });
}

void set_logit_bias(Request& request, const nb::dict& biases) {
  request.logit_bias.clear();
  for (const auto [token, bias] : biases) {
    request.logit_bias[exact_integer(request, "logit_bias", token)] =
        PyFloat_AsDouble(checked(PyNumber_Float(bias.ptr())).ptr());
  }
}

void add_embeddings(Request& request, nb::handle first_token,
                    const nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>& rows) {
  request.embeddings.push_back(
      {.first_token = exact_integer(request, "first_token", first_token),
       .rows = exact_integer(request, "The embeddings' shape", nb::int_(rows.shape(0))),
       .width = exact_integer(request, "The embeddings' shape", nb::int_(rows.shape(1))),
       .values = std::make_shared<const std::vector<float>>(rows.data(), rows.data() + rows.size())});
}

/// Python's handle. A request's share of the pixels can be dropped on the engine's thread, without the GIL.
struct SharedPicture {
  std::shared_ptr<const Picture> picture;
};

void copy_picture(SharedPicture* self,
                  const nb::ndarray<const std::uint8_t, nb::shape<-1, -1, 3>, nb::c_contig, nb::device::cpu>& pixels,
                  int frames, std::optional<int> tick) {
  const int width = narrow(nb::int_(pixels.shape(1))).value;
  const int height = narrow(nb::int_(pixels.shape(0))).value / std::max(frames, 1);
  const GilRelease released;
  new (self) SharedPicture{
      std::make_shared<const Picture>(std::span(pixels.data(), pixels.size()), width, height, frames, tick)};
}

void bind_picture(nb::module_& module) {
  nb::class_<SharedPicture>(module, "Picture")
      .def("__init__", copy_picture, nb::arg("pixels"), nb::arg("frames") = 1, nb::arg("tick") = nb::none(),
           "Copies and hashes RGB pixels, already padded to whole tiles, without the GIL. Requests may share them. "
           "A video's frames lie one below another, and `tick` is their distance from its first on M-RoPE's time axis.")
      .def("tobytes",
           [](const SharedPicture& self) {
             return nb::bytes(self.picture->pixels().data(), self.picture->pixels().size());
           })
      .def_prop_ro("tick", [](const SharedPicture& self) { return self.picture->tick(); })
      .def_prop_ro("width", [](const SharedPicture& self) { return self.picture->width(); })
      .def_prop_ro("height", [](const SharedPicture& self) { return self.picture->height(); });
}

void add_image(Request& request, nb::handle first_token, const SharedPicture& shared) {
  request.images.push_back({exact_integer(request, "first_token", first_token), shared.picture});
}

void bind_request(nb::module_& module) {
  nb::class_<Request> type(
      module, "Request",
      "Integers may have any size: a seed wraps, a limit saturates, and any other misfit fails the request.");
  type.def(nb::init<>())
      .def_rw("temperature", &Request::temperature)
      .def_rw("top_p", &Request::top_p)
      .def_rw("min_p", &Request::min_p)
      .def_rw("repetition_penalty", &Request::repetition_penalty)
      .def_rw("presence_penalty", &Request::presence_penalty)
      .def_rw("frequency_penalty", &Request::frequency_penalty)
      .def_rw("routed_experts", &Request::routed_experts)
      .def_rw("prompt_logprobs", &Request::prompt_logprobs)
      .def_rw("sampled_logprobs", &Request::sampled_logprobs)
      .def_rw("processes_logits", &Request::processes_logits)
      .def_rw("stream", &Request::stream)
      .def_rw("imposed_length", &Request::imposed_length)
      .def_rw("trace_drafts", &Request::trace_drafts)
      .def_rw("caller", &Request::caller)
      .def(
          "set_grammar", [](Request& self, const SharedGrammar& shared) { self.grammar = shared.grammar; },
          nb::arg("grammar"))
      .def("add_embeddings", add_embeddings, nb::arg("first_token"), nb::arg("rows"),
           nb::sig("def add_embeddings(self, first_token: int, rows: numpy.typing.NDArray[numpy.float32]) -> None"))
      .def("add_image", add_image, nb::arg("first_token"), nb::arg("picture"),
           nb::sig("def add_image(self, first_token: int, picture: Picture) -> None"),
           "Its `VisionInfo.image_rows` rows stand in for the prompt's tokens from `first_token` on.");
  def_converted(
      type, "prompt_top_logprobs", "int", [](const Request& self) { return self.prompt_top_logprobs; },
      [](Request& self, nb::handle count) {
        self.prompt_top_logprobs = exact_integer(self, "prompt_logprobs", count);
      });
  def_converted(
      type, "seed", "int", [](const Request& self) { return self.seed; },
      [](Request& self, nb::handle seed) {
        self.seed = PyLong_AsUnsignedLongLongMask(checked(PyNumber_Index(seed.ptr())).ptr());
      });
  def_converted(
      type, "logprobs", "int", [](const Request& self) { return self.logprobs; },
      [](Request& self, nb::handle count) { self.logprobs = exact_integer(self, "logprobs", count); });
  def_converted(
      type, "logit_bias", "dict[int, float]", [](const Request& self) { return self.logit_bias; }, set_logit_bias);
  def_limit(type, "max_new_tokens", &Request::max_new_tokens);
  def_limit(type, "min_new_tokens", &Request::min_new_tokens);
  def_limit(type, "top_k", &Request::top_k);
  def_tokens(type, "prompt", &Request::prompt);
  def_tokens(type, "replayed_tokens", &Request::replayed_tokens);
  def_tokens(type, "stop_token_ids", &Request::stop_token_ids);
  def_tokens(type, "bad_token_ids", &Request::bad_token_ids);
  def_tokens(type, "allowed_token_ids", &Request::allowed_token_ids);
  def_output_rows(type, "output_logits", &Request::output_logits);
  def_output_rows(type, "output_hidden_states", &Request::output_hidden_states);
  def_writable_text(type, "cache_salt", &Request::cache_salt);
  def_writable_text(type, "adapter_name", &Request::adapter_name);
}

/// A view that keeps its update alive, or None.
nb::object rows_of(ShapedUpdate& update, std::vector<float>& values, std::size_t width) {
  if (values.empty()) return nb::none();
  return nb::ndarray<nb::numpy, float>(values.data(), {values.size() / width, width}, nb::find(update)).cast();
}

nb::object routes_of(ShapedUpdate& update) {
  std::vector<std::uint16_t>& routes = update.routed_experts;
  if (routes.empty()) return nb::none();
  const std::size_t tokens = routes.size() / update.routed_layers / update.chosen_experts;
  return nb::ndarray<nb::numpy, std::uint16_t>(routes.data(), {tokens, update.routed_layers, update.chosen_experts},
                                               nb::find(update))
      .cast();
}

/// Unlike lists of pairs, dicts of numbers give the garbage collector nothing to walk.
auto dicts_of(const std::vector<std::vector<TokenLogprob>>& lists) {
  nb::typed<nb::list, nb::typed<nb::dict, int, float>> places;
  for (const std::vector<TokenLogprob>& top : lists) {
    const nb::dict likeliest;
    for (const TokenLogprob& entry : top) likeliest[nb::int_(entry.token)] = entry.logprob;
    places.append(likeliest);
  }
  return places;
}

double running_seconds(const ShapedUpdate& update) {
  if (!update.begun) return 0;
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - *update.begun).count();
}

void bind_update(nb::module_& module) {
  nb::class_<ShapedUpdate> type(module, "Update");
  type.def_ro("request_id", &Update::request_id)
      .def_ro("token_ids", &Update::token_ids)
      .def_ro("logprobs", &Update::logprobs)
      .def_ro("prompt_logprobs", &Update::prompt_logprobs)
      .def_ro("cached_tokens", &Update::cached_tokens)
      .def_prop_ro("running_seconds", running_seconds)
      .def_prop_ro("top_logprobs", [](const ShapedUpdate& self) { return dicts_of(self.top_logprobs); })
      .def_prop_ro("prompt_top_logprobs", [](const ShapedUpdate& self) { return dicts_of(self.prompt_top_logprobs); })
      .def_prop_ro(
          "logits", [](ShapedUpdate& self) { return rows_of(self, self.logits, self.vocabulary); },
          nb::sig("def logits(self) -> numpy.typing.NDArray[numpy.float32] | None"))
      .def_prop_ro(
          "unprocessed_logits",
          [](ShapedUpdate& self) { return rows_of(self, self.unprocessed_logits, self.vocabulary); },
          nb::sig("def unprocessed_logits(self) -> numpy.typing.NDArray[numpy.float32] | None"))
      .def_prop_ro(
          "hidden_states", [](ShapedUpdate& self) { return rows_of(self, self.hidden_states, self.width); },
          nb::sig("def hidden_states(self) -> numpy.typing.NDArray[numpy.float32] | None"))
      .def_prop_ro("routed_experts", &routes_of,
                   nb::sig("def routed_experts(self) -> numpy.typing.NDArray[numpy.uint16] | None"))
      .def_ro("proposals", &Update::proposals)
      .def_prop_ro(
          "draft_logits", [](ShapedUpdate& self) { return rows_of(self, self.draft_logits, self.draft_vocabulary); },
          nb::sig("def draft_logits(self) -> numpy.typing.NDArray[numpy.float32] | None"))
      .def_prop_ro(
          "finish_reason",
          [](const ShapedUpdate& self) -> nb::object {
            if (self.finish_reason == FinishReason::none) return nb::none();
            return nb::str(kFinishReasons[static_cast<std::size_t>(self.finish_reason)]);
          },
          nb::sig("def finish_reason(self) -> typing.Literal['stop', 'length', 'abort', 'error', 'complete'] | None"))
      .def_prop_ro("error_code",
                   [](const ShapedUpdate& self) { return kErrorCodes[static_cast<std::size_t>(self.error)]; });
  def_text<ShapedUpdate>(type, "error_message", &Update::error_message);
}

}  // namespace

void bind_requests(nb::module_& module) {
  bind_picture(module);
  bind_request(module);
  bind_update(module);
}

}  // namespace tailrace::bindings
