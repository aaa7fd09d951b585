#include "engine/device_choice.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <sstream>
#include <string_view>

#include "base/error.h"
#include "base/text.h"
#include "cpu/cpu_device.h"

namespace tailrace {
namespace {

constexpr std::array<std::string_view, 4> kCpuPaths = {"plain", "avx2", "avx512", "neon"};
constexpr std::array<std::string_view, 2> kCardPaths = {"sm80", "sm90"};

/// Empty for the best.
struct KernelPaths {
  std::string cpu;
  std::string card;
};

bool holds(const auto& names, const std::string& name) { return std::ranges::find(names, name) != names.end(); }

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

KernelPaths forced_paths() {
  KernelPaths paths;
  const std::string setting = environment("TAILRACE_KERNELS");
  std::istringstream names(setting);
  for (std::string name; std::getline(names, name, ',');) {
    std::string& path = holds(kCpuPaths, name) ? paths.cpu : paths.card;
    if (!path.empty() || !(holds(kCpuPaths, name) || holds(kCardPaths, name))) {
      throw InvalidArgumentError(concat("TAILRACE_KERNELS is '", setting, "'. Unset it, or name one path for a CPU (",
                                        join(kCpuPaths), "), one for a card (", join(kCardPaths),
                                        "), or both with a comma between."));
    }
    path = name;
  }
  return paths;
}

std::string wanted_device(const EngineOptions& options) {
  const std::string setting = environment("TAILRACE_DEVICE");
  const bool from_environment = options.device == "auto" && !setting.empty();
  std::string name = from_environment ? setting : options.device;
  if (name != "auto" && name != "cuda" && name != "cpu") {
    throw InvalidArgumentError(
        concat(from_environment ? "TAILRACE_DEVICE" : "device", " is '", name, "'. Set it to auto, cuda or cpu."));
  }
  return name;
}

/// Null on a machine with no card; throws DeviceError for one that cannot be used.
std::unique_ptr<Device> open_card(const EngineOptions& options, const std::string& path, const CardAccess& cards) {
  const cuda::Survey survey = cards.survey(options.library_folders);
  if (!survey.problem.empty()) throw DeviceError(survey.problem);
  if (survey.cards.empty()) return nullptr;
  if (options.card >= std::ssize(survey.cards)) {
    throw InvalidArgumentError(concat("There is no card ", options.card, ": the visible ones are numbered 0 to ",
                                      survey.cards.size() - 1, ". Choose one of them, or check CUDA_VISIBLE_DEVICES."));
  }
  const cuda::Card& card = survey.cards[options.card];
  if (!card.problem.empty()) {
    throw DeviceError(concat("Cannot use card ", card.index, " (", card.name, "): ", card.problem));
  }
  if (!path.empty() && !holds(card.kernel_paths, path)) {
    throw InvalidArgumentError(concat("TAILRACE_KERNELS asks for ", path, ", but the ", card.name, " runs only ",
                                      join(card.kernel_paths), ". Name one of those, or unset it."));
  }
  return cards.create_device(card.index, path, options.library_folders);
}

}  // namespace

ChosenDevice choose_device(const EngineOptions& options, const CardAccess& cards) {
  const std::string wanted = wanted_device(options);
  const KernelPaths paths = forced_paths();
  ChosenDevice chosen;
  if (wanted != "cpu") {
    try {
      chosen.device = open_card(options, paths.card, cards);
    } catch (const DeviceError& error) {
      if (wanted == "cuda") throw;
      chosen.warnings.push_back(concat(error.what(), " Using the CPU instead, which is far slower."));
    }
  }
  if (!chosen.device) {
    if (wanted == "cuda") {
      throw DeviceError(
          "The device is cuda, but no NVIDIA card is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set the "
          "device to cpu.");
    }
    chosen.device = cpu::create_device(paths.cpu, options.num_threads);
    chosen.is_cpu = true;
  }
  if (wanted == "auto") {
    const bool no_card = chosen.is_cpu && chosen.warnings.empty();
    chosen.notices.push_back(
        concat("Running on ", chosen.device->description(), no_card ? ", since no NVIDIA card is visible." : "."));
  }
  return chosen;
}

}  // namespace tailrace
