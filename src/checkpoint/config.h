#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tailrace {

/// Turns a text file's bytes into UTF-8, or gives nothing if they are not text.
using TextDecoder = std::optional<std::string> (*)(std::string_view bytes);

/// Call it before any file is read. Without a decoder, files must be in UTF-8.
void set_text_decoder(TextDecoder decoder);

/// A JSON object with typed fields. A null field counts as absent, and an absent one without a fallback is an error.
/// Errors are CheckpointErrors that name the file, the field, what was expected and what was found.
class Config {
 public:
  static Config read(const std::filesystem::path& path);
  /// `origin` names the text in messages.
  static Config parse(std::string_view text, const std::string& origin);

  /// Objects merge field by field, null removes a field, and any other value replaces it.
  Config with_overrides(const Config& overrides) const;

  const std::string& origin() const;
  /// Sorted.
  std::vector<std::string> keys() const;
  /// Those of the top-level object `key` of a file, in the file's order.
  std::vector<std::string> keys_as_written(const std::string& key) const;
  bool has(const std::string& key) const;
  /// Whether the field is written as null or was removed by an override, and is not merely left out.
  bool is_null(const std::string& key) const;
  /// Whether it is absent, false or empty.
  bool is_off(const std::string& key) const;
  bool is_text(const std::string& key) const;
  bool is_list(const std::string& key) const;
  /// Whether this field has been asked for, present or not.
  bool was_consulted(const std::string& key) const;

  int integer(const std::string& key, int least, int most, std::optional<int> fallback = {}) const;
  /// Null is an error here: no tensor would reveal a wrong guess at an epsilon or a base.
  double number(const std::string& key, double least, double most, std::optional<double> fallback = {}) const;
  bool flag(const std::string& key, bool fallback) const;
  /// A flag that transformers tests for truth, so null is false.
  bool is_on(const std::string& key, bool if_left_out) const { return flag(key, if_left_out && !is_null(key)); }
  std::string text(const std::string& key, const std::optional<std::string>& fallback = {}) const;
  /// Empty if absent.
  std::vector<std::string> texts(const std::string& key) const;
  /// Whole numbers from zero up.
  std::vector<std::int64_t> sizes(const std::string& key) const;
  std::vector<double> numbers(const std::string& key) const;
  /// Empty if absent.
  Config object(const std::string& key) const;

  /// The field's dotted path from the top of the file.
  std::string path_of(const std::string& key) const { return path_ + key; }
  /// Throws "<file>: `<field>` is <its value>, but <objection>."
  [[noreturn]] void reject(const std::string& key, const std::string& objection) const;

 private:
  struct Document;
  struct Source;

  Config(std::shared_ptr<const Source> node, std::string path);

  std::shared_ptr<const Source> node_;
  std::string path_;
};

}  // namespace tailrace
