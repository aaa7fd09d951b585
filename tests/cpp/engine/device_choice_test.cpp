#include "engine/device_choice.h"

#include <gmock/gmock.h>

#include <cstdlib>
#include <map>
#include <optional>

#include "base/error.h"
#include "cpu/cpu_device.h"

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

  void add_card(const std::string& problem = "") { survey.cards.push_back({0, "L4", 89, 0, {"sm80"}, problem}); }

  ChosenDevice choose(const std::string& device, int card = 0) {
    EngineOptions options;
    options.device = device;
    options.card = card;
    options.num_threads = 1;
    return choose_device(options, {[this](const auto& /*folders*/) { return survey; },
                                   [this](int /*index*/, const std::string& path, const auto& /*folders*/) {
                                     card_path = path;
                                     return cpu::create_device("", 1);
                                   }});
  }

  cuda::Survey survey;
  std::string card_path = "no card was opened";

 private:
  std::map<std::string, std::optional<std::string>> saved_;
};

TEST_F(DeviceChoice, FallsBackToTheCpuWithOneLine) {
  const ChosenDevice chosen = choose("auto");
  EXPECT_TRUE(chosen.is_cpu);
  EXPECT_THAT(chosen.notices, ElementsAre(HasSubstr("no NVIDIA card")));
  EXPECT_THAT(chosen.warnings, IsEmpty());
  EXPECT_THAT(choose("cpu").notices, IsEmpty());
  EXPECT_THAT([&] { choose("cuda"); }, ThrowsMessage<DeviceError>(HasSubstr("no NVIDIA card")));
}

TEST_F(DeviceChoice, WarnsOfAnUnusableCardOrFailsIfItWasAskedFor) {
  add_card("Update the driver.");
  const auto names_the_cause = AllOf(HasSubstr("L4"), HasSubstr("Update the driver."));
  EXPECT_TRUE(choose("auto").is_cpu);
  EXPECT_THAT(choose("auto").warnings, ElementsAre(names_the_cause));
  EXPECT_THAT([&] { choose("cuda"); }, ThrowsMessage<DeviceError>(names_the_cause));
  survey = {};
  survey.problem = "This build has no CUDA code.";
  EXPECT_THAT(choose("auto").warnings, ElementsAre(HasSubstr(survey.problem)));
}

TEST_F(DeviceChoice, ObeysTheOptionAndThenTheEnvironment) {
  add_card();
  EXPECT_FALSE(choose("auto").is_cpu);
  EXPECT_THAT([&] { choose("auto", 1); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("no card 1")));
  setenv("TAILRACE_DEVICE", "cpu", 1);
  EXPECT_TRUE(choose("auto").is_cpu);
  EXPECT_FALSE(choose("cuda").is_cpu);
  setenv("TAILRACE_DEVICE", "tpu", 1);
  EXPECT_THAT([&] { choose("auto"); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("TAILRACE_DEVICE is 'tpu'")));
}

TEST_F(DeviceChoice, GivesAKernelPathOnlyToItsOwnKindOfDevice) {
  add_card();
  setenv("TAILRACE_KERNELS", "plain", 1);
  EXPECT_FALSE(choose("cuda").is_cpu);
  EXPECT_EQ(card_path, "");
  setenv("TAILRACE_KERNELS", "sm90", 1);
  EXPECT_TRUE(choose("cpu").is_cpu);
  EXPECT_THAT([&] { choose("auto"); }, ThrowsMessage<InvalidArgumentError>(HasSubstr("runs only sm80")));
  setenv("TAILRACE_KERNELS", "plain,sm80", 1);
  EXPECT_THAT(choose("cpu").device->description(), HasSubstr("plain"));
  choose("cuda");
  EXPECT_EQ(card_path, "sm80");
  for (const char* bad : {"sse", "plain,avx2"}) {
    setenv("TAILRACE_KERNELS", bad, 1);
    EXPECT_THAT([&] { choose("cpu"); }, ThrowsMessage<InvalidArgumentError>(HasSubstr(bad)));
  }
}

}  // namespace
}  // namespace tailrace
