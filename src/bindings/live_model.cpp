#include "bindings/live_model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <set>

#include "base/given_source.h"
#include "bindings/conversions.h"
#include "bindings/gil.h"
#include "engine/live_model.h"

namespace tailrace::bindings {
namespace {

using AnyArray = nb::ndarray<nb::ro>;

DType type_of(const AnyArray& array) {
  using Code = nb::dlpack::dtype_code;
  const auto is = [type = array.dtype()](Code code, int bits) {
    return type.code == static_cast<std::uint8_t>(code) && type.bits == bits && type.lanes == 1;
  };
  if (is(Code::Float, 32)) return DType::f32;
  return is(Code::Float, 16) ? DType::f16 : is(Code::Bfloat, 16) ? DType::bf16 : DType::other;
}

bool is_row_major(const AnyArray& array) {
  std::int64_t stride = 1;
  for (std::size_t axis = array.ndim(); axis-- > 0; stride *= static_cast<std::int64_t>(array.shape(axis))) {
    if (array.shape(axis) > 1 && array.stride(axis) != stride) return false;
  }
  return true;
}

void update_weights(LiveModel& model, const std::vector<std::pair<nb::str, nb::object>>& named_tensors, bool finished) {
  std::vector<AnyArray> arrays(named_tensors.size());
  std::vector<StoredTensor> tensors;
  std::set<int> gpus;
  for (const auto& [own_name, object] : named_tensors) {
    const std::string name = from_text(own_name);
    const auto refusal = [&](const char* fault) {
      return InvalidArgumentError(
          concat("The update's tensor `", name.substr(0, 200), "` ", fault, ". Nothing was changed."));
    };
    AnyArray& array = arrays[tensors.size()];
    if (!nb::try_cast(object, array, false) || !array.is_valid()) {
      throw refusal("is no array that DLPack can take. Give whole tensors, and gather any that are sharded");
    }
    if (!is_row_major(array)) throw refusal("is not contiguous");
    const int place = array.device_type();
    const bool is_on_gpu = place == nb::device::cuda::value;
    if (!is_on_gpu && place != nb::device::cpu::value && place != nb::device::cuda_host::value) {
      throw refusal("is neither in host memory nor on an NVIDIA GPU");
    }
    if (is_on_gpu) gpus.insert(array.device_id());
    tensors.push_back({.name = name,
                       .source = std::make_shared<LentSource>("the update", array.data(), array.nbytes(),
                                                              is_on_gpu ? &download_from_gpu : nullptr),
                       .type = type_of(array),
                       .shape = Shape(array.shape_ptr(), array.shape_ptr() + array.ndim())});
  }
  const GilRelease released;
  const CallerContext kept;
  // Whichever streams are still writing them.
  for (const int gpu : gpus) wait_for_gpu(gpu);
  model.update_weights(tensors, finished);
}

nb::typed<nb::list, nb::str> load_adapter(LiveModel& model, const nb::str& own_name,
                                          const std::filesystem::path& folder) {
  const std::string name = from_text(own_name);
  std::vector<std::string> notices;
  {
    const GilRelease released;
    notices = model.load_adapter(name, folder);
  }
  return to_texts(notices);
}

void unload_adapter(LiveModel& model, const nb::str& own_name) {
  const std::string name = from_text(own_name);
  const GilRelease released;
  model.unload_adapter(name);
}

}  // namespace

void bind_live_model(nb::module_& module) {
  using Released = nb::call_guard<GilRelease>;
  nb::class_<LiveModel>(module, "LiveModel", "Its calls wait without the GIL.")
      .def("sleep", &LiveModel::sleep, nb::arg("level"), Released())
      .def("wake", &LiveModel::wake, nb::arg("weights"), nb::arg("cache"), Released())
      .def_prop_ro("is_sleeping", &LiveModel::is_sleeping)
      .def("update_weights", update_weights, nb::arg("named_tensors"), nb::arg("finished"))
      .def("update_weights_from", nb::overload_cast<const std::filesystem::path&, bool>(&LiveModel::update_weights),
           nb::arg("folder"), nb::arg("finished"), Released())
      .def("reset_prefix_cache", &LiveModel::reset_prefix_cache, Released())
      .def("load_adapter", load_adapter, nb::arg("name"), nb::arg("folder"))
      .def("unload_adapter", unload_adapter, nb::arg("name"))
      .def_prop_ro("adapter_names", [](const LiveModel& self) { return to_texts(self.adapter_names()); });
}

}  // namespace tailrace::bindings
