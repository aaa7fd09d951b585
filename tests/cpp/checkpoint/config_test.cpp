#include "checkpoint/config.h"

#include "files.h"

namespace tailrace {
namespace {

using test_files::refusal;
using ::testing::ElementsAre;
using ::testing::HasSubstr;

Config parse(const std::string& text) { return Config::parse(text, "config.json"); }

TEST(Config, ReadsTypedFields) {
  const Config config = parse(
      "\xEF\xBB\xBF"
      R"({"size": 4.096e3, "eps": 1e-5, "on": true, "quoted": "a \" NaN [", "none": null, "cap": -Infinity,
          "names": ["a", "b"], "shape": [0, 5000000000], "inner": {"size": 7}})");
  EXPECT_EQ(config.integer("size", 1, 4096), 4096);
  EXPECT_EQ(config.number("eps", 0, 1), 1e-5);
  EXPECT_TRUE(config.flag("on", false));
  EXPECT_EQ(config.text("quoted"), "a \" NaN [");
  EXPECT_EQ(config.integer("none", 1, 9, 3), 3);
  EXPECT_THAT(config.texts("names"), ElementsAre("a", "b"));
  EXPECT_THAT(config.sizes("shape"), ElementsAre(0, 5000000000));
  EXPECT_EQ(config.object("inner").integer("size", 1, 9), 7);
  EXPECT_TRUE(config.object("none").keys().empty());
}

TEST(Config, NamesTheFileTheFieldAndBothValues) {
  for (const std::string value : {"0", "-1", "101", "2.5", "4294967297", "1e+300", "\"7\"", "true", "null", "[7]"}) {
    EXPECT_EQ(refusal([&] { parse(R"({"llm": {"size": )" + value + "}}").object("llm").integer("size", 1, 100); }),
              "config.json: `llm.size` is " + value + ", but should be a whole number from 1 to 100.");
  }
  const Config config = parse(R"({"one": 1, "nan": NaN, "mixed": ["a", -1]})");
  EXPECT_THAT(refusal([&] { config.number("absent", 0, 1); }), HasSubstr("`absent` is missing"));
  EXPECT_THAT(refusal([&] { config.number("nan", 0, 1, 0.5); }), HasSubstr("NaN"));
  EXPECT_THAT(refusal([&] { config.flag("one", true); }), HasSubstr("true or false"));
  EXPECT_THAT(refusal([&] { config.text("one"); }), HasSubstr("a string"));
  EXPECT_THAT(refusal([&] { config.object("one"); }), HasSubstr("an object"));
  EXPECT_THAT(refusal([&] { config.texts("mixed"); }), HasSubstr("list of strings"));
  EXPECT_THAT(refusal([&] { config.sizes("mixed"); }), HasSubstr("list of whole numbers"));
}

TEST(Config, RefusesTextThatIsNoObject) {
  EXPECT_THAT(refusal([] { parse("{\n\"a\": 1,\n}"); }), HasSubstr("line 3"));
  EXPECT_THAT(refusal([] { parse(R"({"a": 1e999})"); }), HasSubstr("overflow"));
  EXPECT_THAT(refusal([] { parse(R"({"a": "open\)"); }), HasSubstr("not valid JSON"));
  EXPECT_THAT(refusal([] { parse("[]"); }), HasSubstr("should be a JSON object"));
  EXPECT_THAT(refusal([] { parse(std::string(100000, '[') + std::string(100000, ']')); }), HasSubstr("nested"));
}

TEST(Config, OverridesMergeFieldByField) {
  const Config config = parse(R"({"rope": {"type": "linear", "factor": 2}, "window": 5})")
                            .with_overrides(Config::parse(R"({"rope": {"factor": 4}, "window": null})", "overrides"));
  EXPECT_EQ(config.object("rope").text("type"), "linear");
  EXPECT_EQ(config.object("rope").number("factor", 1, 9), 4);
  EXPECT_FALSE(config.was_consulted("window"));
  EXPECT_FALSE(config.has("window"));
  EXPECT_TRUE(config.was_consulted("window"));
  EXPECT_EQ(config.origin(), "config.json with overrides");
}

}  // namespace
}  // namespace tailrace
