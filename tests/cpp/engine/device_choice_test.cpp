#include "backends/device_choice.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <map>
#include <optional>

#include "base/error.h"
#include "cpu/cpu_device.h"
#include "engine/options.h"

namespace tailrace {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

class DeviceChoice : public testing::Test {
 protected:
  void SetUp() override {
    for (const char* name : {"TAILRACE_DEVICE", "TAILRACE_KERNELS"}) {
      if (const char* value = std::getenv(name)) saved_[name] = value;
      saved_.try_emplace(name);
      unsetenv(name);
    }
  }

  void TearDown() override {
    for (const auto& [name, value] : saved_) value ? setenv(name.c_str(), value->c_str(), 1) : unsetenv(name.c_str());
  }

  void add_gpu(const std::string& problem = "") {
    survey.gpus.push_back({{.name = "L4", .compute_capability = 89, .native_code = {80}},
                           static_cast<int>(survey.gpus.size()),
                           0,
                           {"sm80"},
                           problem});
  }

  ChosenDevices choose(const std::string& device, const std::vector<int>& devices = {}, int tp = 1) {
    EngineOptions options = base;
    options.device = device;
    options.devices = devices;
    options.tp = tp;
    options.num_threads = 1;
    validate(options);
    return choose_devices(options, {.ranks = 0},
                          {[this](const auto& /*folders*/) { return survey; },
                           [this](int /*index*/, const std::string& path, const auto& /*folders*/) {
                             gpu_path = path;
                             return cpu::create_device("", 1);
                           },
                           [](auto /*devices*/, const World& world, const auto& /*folders*/) {
                             Communicators made = cpu::create_communicators(world.ranks);
                             made.warning = "The links are slow.";
                             return made;
                           }});
  }

  EngineOptions base;
  cuda::Survey survey;
  std::string gpu_path = "no GPU was opened";

 private:
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(DeviceChoice, FallsBackToTheCpuWithOneLine) {
  const ChosenDevices chosen = choose("auto");
  EXPECT_TRUE(chosen.is_cpu);
  EXPECT_THAT(chosen.notices, ElementsAre(HasSubstr("no NVIDIA GPU")));
  EXPECT_THAT(chosen.warnings, IsEmpty());
  EXPECT_THAT(choose("cpu").notices, IsEmpty());
  EXPECT_THAT([&] { choose("cuda"); }, ThrowsMessage<DeviceError>(HasSubstr("no NVIDIA GPU")));
}

TEST_F(DeviceChoice, WarnsOfAnUnusableGpuOrFailsIfItWasAskedFor) {
  add_gpu("Update the driver.");
  const auto names_the_cause = AllOf(HasSubstr("L4"), HasSubstr("Update the driver."));
  EXPECT_TRUE(choose("auto").is_cpu);
  EXPECT_THAT(choose("auto").warnings, ElementsAre(names_the_cause));
  EXPECT_THAT([&] { choose("cuda"); }, ThrowsMessage<DeviceError>(names_the_cause));
  survey = {};
  survey.problem = "This build has no CUDA code.";
  EXPECT_THAT(choose("auto").warnings, ElementsAre(HasSubstr(survey.problem)));
}

TEST_F(DeviceChoice, ObeysTheOptionAndThenTheEnvironment) {
  add_gpu();
  EXPECT_FALSE(choose("auto").is_cpu);
  EXPECT_THAT([&] { choose("auto", {1}); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("no GPU 1")));
  setenv("TAILRACE_DEVICE", "cpu", 1);
  EXPECT_TRUE(choose("auto").is_cpu);
  EXPECT_FALSE(choose("cuda").is_cpu);
  setenv("TAILRACE_DEVICE", "tpu", 1);
  EXPECT_THAT([&] { choose("auto"); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("TAILRACE_DEVICE is 'tpu'")));
}

TEST_F(DeviceChoice, UsesAtMostTpGpusOrThoseListed) {
  for (int gpu = 0; gpu < 3; ++gpu) add_gpu();
  EXPECT_THAT(choose("cuda", {}, 2).places, ElementsAre(0, 1));
  EXPECT_THAT(choose("cuda", {}, 2).warnings, ElementsAre("The links are slow."));
  EXPECT_THAT(choose("cuda", {}, 8).notices, ElementsAre(HasSubstr("rank 2 on"), HasSubstr("the 3 that are present")));
  EXPECT_THAT(choose("cuda", {2, 0, 2}).places, ElementsAre(2, 0, 2));
  EXPECT_THAT(choose("cpu", {}, 4).places, ElementsAre(0));
  EXPECT_THAT(choose("cpu", {0, 1}).places, ElementsAre(0, 0));
  EXPECT_THAT([&] { choose("cuda", {0, 1, 2}, 2); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("tp is 2")));
  EXPECT_THAT([&] { choose("cuda", {0, -1}); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("-1")));
  EXPECT_THAT([&] { choose("cuda", {0, 3}); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("no GPU 3")));
}

TEST_F(DeviceChoice, SaysOnceWhatSlowsItsGpus) {
  for (int gpu = 0; gpu < 2; ++gpu) {
    add_gpu();
    survey.gpus.back().compute_capability = 120;
  }
  EXPECT_THAT(choose("cuda", {}, 2).notices, ElementsAre(HasSubstr("TAILRACE_CUDA_ARCHS=120"), HasSubstr("2 ranks")));
}

TEST_F(DeviceChoice, GivesAKernelPathOnlyToItsOwnKindOfDevice) {
  add_gpu();
  setenv("TAILRACE_KERNELS", "plain", 1);
  EXPECT_FALSE(choose("cuda").is_cpu);
  EXPECT_EQ(gpu_path, "");
  setenv("TAILRACE_KERNELS", "sm90", 1);
  EXPECT_TRUE(choose("cpu").is_cpu);
  EXPECT_THAT([&] { choose("auto"); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("runs only sm80")));
  setenv("TAILRACE_KERNELS", "plain,sm80", 1);
  EXPECT_THAT(choose("cpu").devices[0]->description(), HasSubstr("plain"));
  choose("cuda");
  EXPECT_EQ(gpu_path, "sm80");
  for (const char* bad : {"sse", "plain,avx2"}) {
    setenv("TAILRACE_KERNELS", bad, 1);
    EXPECT_THAT([&] { choose("cpu"); }, ThrowsMessage<InvalidArgumentError>(HasSubstr(bad)));
  }
}

}  // namespace
}  // namespace tailrace
