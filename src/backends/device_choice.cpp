#include "backends/device_choice.h"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <numeric>
#include <sstream>
#include <string_view>

#include "base/error.h"
#include "base/text.h"

namespace tailrace {
namespace {

constexpr std::array<std::string_view, 4> kCpuPaths = {"plain", "avx2", "avx512", "neon"};
constexpr std::array<std::string_view, 2> kGpuPaths = {"sm80", "sm90"};

/// Empty for the best.
struct KernelPaths {
  std::string cpu;
  std::string gpu;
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
    std::string& path = holds(kCpuPaths, name) ? paths.cpu : paths.gpu;
    if (!path.empty() || !(holds(kCpuPaths, name) || holds(kGpuPaths, name))) {
      throw InvalidArgumentError(concat("TAILRACE_KERNELS is '", setting, "'. Unset it, or name one path for a CPU (",
                                        join(kCpuPaths), "), one for a GPU (", join(kGpuPaths),
                                        "), or both with a comma between."));
    }
    path = name;
  }
  return paths;
}

std::string wanted_device(const DeviceOptions& options) {
  const std::string setting = environment("TAILRACE_DEVICE");
  const bool from_environment = options.device == "auto" && !setting.empty();
  std::string name = from_environment ? setting : options.device;
  if (name != "auto" && name != "cuda" && name != "cpu") {
    throw InvalidArgumentError(
        concat(from_environment ? "TAILRACE_DEVICE" : "device", " is '", name, "'. Set it to auto, cuda or cpu."));
  }
  return name;
}

void check_gpu(const cuda::Survey& survey, int index, const std::string& path) {
  if (index >= std::ssize(survey.gpus)) {
    throw InvalidArgumentError(concat("There is no GPU ", index, ": the visible ones are numbered 0 to ",
                                      survey.gpus.size() - 1, ". Choose among them, or check CUDA_VISIBLE_DEVICES."));
  }
  const cuda::Gpu& gpu = survey.gpus[index];
  if (!gpu.problem.empty()) {
    throw DeviceError(concat("Cannot use GPU ", gpu.index, " (", gpu.name, "): ", gpu.problem));
  }
  if (!path.empty() && !holds(gpu.kernel_paths, path)) {
    throw InvalidArgumentError(concat("TAILRACE_KERNELS asks for ", path, ", but the ", gpu.name, " runs only ",
                                      join(gpu.kernel_paths), ". Name one of those, or unset it."));
  }
}

/// Has no devices on a machine with no GPU; throws DeviceError for one that cannot be used.
ChosenDevices open_gpus(const DeviceOptions& options, const World& world, const std::string& path,
                        const GpuAccess& gpus) {
  const cuda::Survey survey = gpus.survey(options.library_folders);
  if (!survey.problem.empty()) throw DeviceError(survey.problem);
  ChosenDevices chosen;
  if (survey.gpus.empty()) return chosen;
  chosen.places = options.devices;
  if (chosen.places.empty()) {
    // Other processes count on this one's ranks, so then it cannot make do with fewer.
    chosen.places.resize(world.ranks > 0 ? options.tp : std::min<std::size_t>(options.tp, survey.gpus.size()));
    std::iota(chosen.places.begin(), chosen.places.end(), 0);
  }
  for (const int index : chosen.places) check_gpu(survey, index, path);
  for (const int index : chosen.places) {
    chosen.devices.push_back(gpus.create_device(index, path, options.library_folders));
    for (std::string& notice : cuda::notices_for(survey.gpus[index])) {
      if (!holds(chosen.notices, notice)) chosen.notices.push_back(std::move(notice));
    }
  }
  return chosen;
}

void open_cpu(const DeviceOptions& options, const std::string& path, ChosenDevices& chosen) {
  const int ranks = std::max(static_cast<int>(options.devices.size()), 1);
  const int threads = options.num_threads > 0 ? options.num_threads : cpu::default_thread_count();
  for (int rank = 0; rank < ranks; ++rank) {
    chosen.devices.push_back(cpu::create_device(path, std::max(threads / ranks, 1)));
  }
  chosen.places.assign(ranks, 0);
  chosen.is_cpu = true;
}

Communicators sole_communicator() {
  Communicators made;
  made.ranks.push_back(std::make_unique<SoleRank>());
  return made;
}

Communicators join_ranks(const ChosenDevices& chosen, const DeviceOptions& options, World world, const GpuAccess& gpus,
                         const std::function<Communicators()>& join_cpus) {
  if (world.ranks == 0) world.ranks = static_cast<int>(chosen.devices.size());
  if (world.ranks == 1) return sole_communicator();
  if (chosen.is_cpu) return join_cpus ? join_cpus() : cpu::create_communicators(world.ranks);
  std::vector<Device*> devices;
  devices.reserve(chosen.devices.size());
  for (const auto& device : chosen.devices) devices.push_back(device.get());
  return gpus.create_communicators(devices, world, options.library_folders);
}

std::string describe_ranks(const ChosenDevices& chosen) {
  std::vector<std::string> ranks;
  for (std::size_t index = 0; index < chosen.devices.size(); ++index) {
    const int rank = chosen.communicators.ranks[index]->rank();
    ranks.push_back(concat("rank ", rank, " on ", chosen.devices[index]->description()));
  }
  return concat("The model is sharded across ", chosen.communicators.ranks.front()->ranks(), " ranks: ", join(ranks),
                ".");
}

}  // namespace

ChosenDevices ChosenDevices::sole(std::unique_ptr<Device> device, bool is_cpu) {
  ChosenDevices chosen;
  chosen.devices.push_back(std::move(device));
  chosen.places = {0};
  chosen.communicators = sole_communicator();
  chosen.is_cpu = is_cpu;
  return chosen;
}

bool chooses_cpu(const DeviceOptions& options) {
  const std::string wanted = wanted_device(options);
  if (wanted != "auto") return wanted == "cpu";
  const cuda::Survey survey = cuda::survey(options.library_folders);
  return survey.gpus.empty() && survey.problem.empty();
}

ChosenDevices choose_devices(const DeviceOptions& options, const World& world, const GpuAccess& gpus,
                             const std::function<Communicators()>& join_cpus) {
  const std::string wanted = wanted_device(options);
  const KernelPaths paths = forced_paths();
  ChosenDevices chosen;
  if (wanted != "cpu") {
    try {
      chosen = open_gpus(options, world, paths.gpu, gpus);
    } catch (const DeviceError& error) {
      if (wanted == "cuda" || world.ranks > 0) throw;
      chosen.warnings.push_back(concat(error.what(), " Using the CPU instead, which is far slower."));
    }
  }
  if (chosen.devices.empty()) {
    if (wanted == "cuda") {
      throw DeviceError(
          "The device is cuda, but no NVIDIA GPU is visible. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or set the "
          "device to cpu.");
    }
    if (options.activations == "fp8") {
      throw InvalidArgumentError(
          "activations is 'fp8', which needs a GPU, but the device is the CPU. Leave activations unset, or run "
          "`tailrace check_env` if there is a GPU.");
    }
    open_cpu(options, paths.cpu, chosen);
  }
  chosen.communicators = join_ranks(chosen, options, world, gpus, join_cpus);

  const int ranks = static_cast<int>(chosen.devices.size());
  if (chosen.communicators.ranks.front()->ranks() > 1) {
    chosen.notices.push_back(describe_ranks(chosen));
  } else if (wanted == "auto") {
    const bool no_gpu = chosen.is_cpu && chosen.warnings.empty();
    chosen.notices.push_back(concat("Running on ", chosen.devices.front()->description(),
                                    no_gpu ? ", since no NVIDIA GPU is visible." : "."));
  }
  if (ranks < options.tp) {
    chosen.notices.push_back(concat("tp=", options.tp, " allows ", options.tp, " devices; using the ",
                                    ranks == 1 ? "one that is " : concat(ranks, " that are "),
                                    options.devices.empty() ? "present." : "listed."));
  }
  if (!chosen.communicators.warning.empty()) chosen.warnings.push_back(chosen.communicators.warning);
  return chosen;
}

}  // namespace tailrace
