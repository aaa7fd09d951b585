#include "checkpoint/config.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>
#include <tuple>
#include <utility>

#include "base/error.h"
#include "base/file.h"
#include "checkpoint/json_text.h"

namespace tailrace {
namespace {

using Json = nlohmann::json;

TextDecoder text_decoder = nullptr;

std::string describe_json(const Json& value) {
  constexpr std::size_t kLongest = 80;
  const std::string text = value.dump(-1, ' ', /*ensure_ascii=*/true);
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

/// The parser's message without its code, and without the raw bytes that it quotes, which need not be UTF-8.
std::string explain(const Json::exception& error) {
  std::string_view message = error.what();
  message.remove_prefix(message.find("] ") + 2);
  return std::string(message.substr(0, std::min<std::size_t>(message.find("; last read"), 200)));
}

bool is_size(const Json& value) {
  return value.is_number_unsigned() && value.get<std::uint64_t>() <= std::numeric_limits<std::int64_t>::max();
}

// NOLINTNEXTLINE(misc-no-recursion): the parser bounds the depth.
void list_nulls(const Json& object, const std::string& path, std::set<std::string>& paths) {
  for (auto field = object.begin(); field != object.end(); ++field) {
    if (field->is_null()) paths.insert(path + field.key());
    if (field->is_object()) list_nulls(*field, path + field.key() + ".", paths);
  }
}

}  // namespace

void set_text_decoder(TextDecoder decoder) { text_decoder = decoder; }

struct Config::Document {
  Json root;
  std::string origin;
  std::set<std::string> consulted;
  /// The paths of the fields that overrides removed.
  std::set<std::string> removed;
  /// Of a file.
  std::string text;
};

struct Config::Source {
  std::shared_ptr<Document> document;
  const Json* object = nullptr;

  static Config top(Json root, const std::string& origin) {
    const auto whole = std::make_shared<Document>(Document{std::move(root), origin, {}, {}, {}});
    return {std::make_shared<Source>(Source{whole, &whole->root}), ""};
  }

  static const Json& field(const Config& config, const std::string& key) {
    static const Json kAbsent;
    const Source& node = *config.node_;
    node.document->consulted.insert(config.path_of(key));
    const auto found = node.object->find(key);
    return found == node.object->end() ? kAbsent : *found;
  }
};

Config::Config(std::shared_ptr<const Source> node, std::string path) : node_(std::move(node)), path_(std::move(path)) {}

Config Config::read(const std::filesystem::path& path) {
  const File file(path);
  reject_placeholder(file);
  const auto parse_file = [&](const std::string& text) {
    Config config = parse(text, file.name());
    config.node_->document->text = text;
    return config;
  };
  const std::string bytes = read_text(file, 0, file.size());
  try {
    return parse_file(bytes);
  } catch (const CheckpointError&) {
    // The decoder comes second because it waits for Python's lock, which the tokenizer holds while it loads.
    const std::optional<std::string> text = text_decoder != nullptr ? text_decoder(bytes) : std::nullopt;
    if (!text) throw;
    return parse_file(*text);
  }
}

Config Config::parse(std::string_view text, const std::string& origin) {
  Json root;
  try {
    root = Json::parse(to_strict_json(text, origin));
  } catch (const Json::exception& error) {
    throw CheckpointError(concat(origin, " is not valid JSON: ", explain(error), "."));
  }
  if (!root.is_object())
    throw CheckpointError(concat(origin, " should be a JSON object, but is ", describe_json(root), "."));
  return Source::top(std::move(root), origin);
}

Config Config::with_overrides(const Config& overrides) const {
  Json merged = *node_->object;
  merged.merge_patch(*overrides.node_->object);
  Config config = Source::top(std::move(merged), concat(origin(), " with ", overrides.origin()));
  list_nulls(*overrides.node_->object, "", config.node_->document->removed);
  return config;
}

const std::string& Config::origin() const { return node_->document->origin; }

std::vector<std::string> Config::keys() const {
  std::vector<std::string> names;
  for (auto field = node_->object->begin(); field != node_->object->end(); ++field) names.push_back(field.key());
  return names;
}

std::vector<std::string> Config::keys_as_written(const std::string& key) const {
  std::vector<std::string> names;
  if (object(key).keys().empty()) return names;
  bool is_inside = false;
  const auto note = [&](int depth, Json::parse_event_t event, const Json& parsed) {
    if (event == Json::parse_event_t::key && depth == 1) is_inside = parsed == key;
    if (event == Json::parse_event_t::key && depth == 2 && is_inside) names.push_back(parsed.get<std::string>());
    return true;
  };
  std::ignore = Json::parse(to_strict_json(node_->document->text, origin()), note);
  return names;
}

bool Config::has(const std::string& key) const { return !Source::field(*this, key).is_null(); }

bool Config::is_null(const std::string& key) const {
  return !has(key) && (node_->object->contains(key) || node_->document->removed.contains(path_of(key)));
}

bool Config::is_off(const std::string& key) const {
  const Json& value = Source::field(*this, key);
  return value.empty() || value == false || (value.is_string() && value.get_ref<const std::string&>().empty());
}

bool Config::is_text(const std::string& key) const { return Source::field(*this, key).is_string(); }

bool Config::is_list(const std::string& key) const { return Source::field(*this, key).is_array(); }

bool Config::was_consulted(const std::string& key) const { return node_->document->consulted.contains(path_of(key)); }

int Config::integer(const std::string& key, int least, int most, std::optional<int> fallback) const {
  const Json& value = Source::field(*this, key);
  if (value.is_null() && fallback) return *fallback;
  if (value.is_number()) {
    // Some tools write 4096 as 4096.0.
    const auto found = value.get<double>();
    if (found >= least && found <= most && found == std::floor(found)) return static_cast<int>(found);
  }
  reject(key, concat("should be a whole number from ", least, " to ", most));
}

double Config::number(const std::string& key, double least, double most, std::optional<double> fallback) const {
  const Json& value = Source::field(*this, key);
  if (fallback && !node_->object->contains(key)) return *fallback;
  if (value.is_number() && value.get<double>() >= least && value.get<double>() <= most) return value.get<double>();
  reject(key, concat("should be a number from ", least, " to ", most));
}

bool Config::flag(const std::string& key, bool fallback) const {
  const Json& value = Source::field(*this, key);
  if (value.is_null()) return fallback;
  if (!value.is_boolean()) reject(key, "should be true or false");
  return value.get<bool>();
}

std::string Config::text(const std::string& key, const std::optional<std::string>& fallback) const {
  const Json& value = Source::field(*this, key);
  if (value.is_null() && fallback) return *fallback;
  if (!value.is_string()) reject(key, "should be a string");
  return value.get<std::string>();
}

std::vector<std::string> Config::texts(const std::string& key) const {
  const Json& value = Source::field(*this, key);
  if (value.is_null()) return {};
  if (!value.is_array() ||
      !std::all_of(value.begin(), value.end(), [](const Json& item) { return item.is_string(); })) {
    reject(key, "should be a list of strings");
  }
  return value.get<std::vector<std::string>>();
}

std::vector<std::int64_t> Config::sizes(const std::string& key) const {
  const Json& value = Source::field(*this, key);
  if (!value.is_array() || !std::all_of(value.begin(), value.end(), is_size)) {
    reject(key, "should be a list of whole numbers from 0 to 2^63 - 1");
  }
  return value.get<std::vector<std::int64_t>>();
}

std::vector<double> Config::numbers(const std::string& key) const {
  const Json& value = Source::field(*this, key);
  if (!value.is_array() ||
      !std::all_of(value.begin(), value.end(), [](const Json& item) { return item.is_number(); })) {
    reject(key, "should be a list of numbers");
  }
  return value.get<std::vector<double>>();
}

Config Config::object(const std::string& key) const {
  static const Json kEmpty = Json::object();
  const Json& value = Source::field(*this, key);
  if (!value.is_null() && !value.is_object()) reject(key, "should be an object");
  return {std::make_shared<Source>(Source{node_->document, value.is_null() ? &kEmpty : &value}), path_of(key) + "."};
}

void Config::reject(const std::string& key, const std::string& objection) const {
  const std::string found = node_->object->contains(key) ? describe_json(Source::field(*this, key)) : "missing";
  throw CheckpointError(concat(origin(), ": `", path_of(key), "` is ", found, ", but ", objection, "."));
}

}  // namespace tailrace
