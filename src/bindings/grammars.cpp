// Grammars through llguidance's C interface, which its Python package exports too. Its Python interface needs the GIL
// twice for each mask, and holds it while it indexes a vocabulary.
#include "bindings/grammars.h"

#include <dlfcn.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <string_view>
#include <utility>

#include "base/error.h"
#include "bindings/conversions.h"
#include "bindings/gil.h"

namespace tailrace::bindings {
namespace {

// As llguidance.h lays them out. Later releases may add fields at the end, for which zero is the default.

struct TokenizerSettings {
  std::uint32_t token_count = 0;
  std::uint32_t end_token = 0;
  const std::uint32_t* lengths = nullptr;
  const char* bytes = nullptr;
  const char* tokenizer_json = nullptr;
  bool encodes_only_text = false;
  void* encode = nullptr;
  /// It encodes only text that it forces, and our grammars leave every spelling to the model.
  bool encodes_greedily = true;
  std::array<void*, 32> later_fields{};
};

struct MatcherSettings {
  const void* tokenizer = nullptr;
  std::uint32_t buffer_log_level = 0;
  std::uint32_t stderr_log_level = 0;
  std::array<bool, 2> abilities{};
  std::size_t max_items_in_row = 0;
  std::array<std::uint64_t, 5> other_limits{};
  bool precomputes_lexemes = false;
  bool verbose_errors = false;
  std::array<void*, 32> later_fields{};
};

class Library {
 public:
  explicit Library(const std::string& path) : handle_(::dlopen(path.c_str(), RTLD_NOW)) {
    find("llg_new_tokenizer", new_tokenizer);
    find("llg_free_tokenizer", free_tokenizer);
    find("llg_constraint_init_set_defaults", set_defaults);
    find("llg_new_matcher", new_matcher);
    find("llg_clone_matcher", clone_matcher);
    find("llg_free_matcher", free_matcher);
    find("llg_matcher_consume_token", consume_token);
    find("llg_matcher_compute_mask_into", compute_mask);
    find("llg_matcher_is_accepting", is_accepting);
    find("llg_matcher_is_stopped", is_stopped);
    find("llg_matcher_get_error", get_error);
  }

  void* (*new_tokenizer)(const TokenizerSettings*, char* error, std::size_t error_bytes) = nullptr;
  void (*free_tokenizer)(void*) = nullptr;
  void (*set_defaults)(MatcherSettings*, const void* tokenizer) = nullptr;
  void* (*new_matcher)(const MatcherSettings*, const char* kind, const char* grammar) = nullptr;
  void* (*clone_matcher)(const void*) = nullptr;
  void (*free_matcher)(void*) = nullptr;
  std::int32_t (*consume_token)(void*, std::uint32_t token) = nullptr;
  std::int32_t (*compute_mask)(void*, std::uint32_t* words, std::size_t bytes) = nullptr;
  bool (*is_accepting)(void*) = nullptr;
  bool (*is_stopped)(const void*) = nullptr;
  const char* (*get_error)(void*) = nullptr;

 private:
  template <typename Function>
  void find(const char* name, Function*& function) const {
    function = handle_ == nullptr ? nullptr : reinterpret_cast<Function*>(::dlsym(handle_, name));
    if (function != nullptr) return;
    throw Error(concat("The installed llguidance lacks ", name, ". Run `pip install 'llguidance>=1.5.1,<2'`."));
  }

  void* handle_;
};

/// A vocabulary as llguidance reads one. Its end token lies past the model's, as each request has its own.
struct TokenIndex {
  Library library;
  std::shared_ptr<void> tokenizer;
  int width = 0;
};

void index_tokens(TokenIndex* self, const std::string& library_path, const nb::bytes& bytes,
                  const std::vector<std::uint32_t>& lengths) {
  std::size_t total = 0;
  for (const std::uint32_t length : lengths) total += length;
  if (lengths.empty() || total != bytes.size()) throw InvalidArgumentError("The tokens' lengths do not add up.");
  const auto count = static_cast<std::uint32_t>(lengths.size());
  const TokenizerSettings settings{count, count - 1, lengths.data(), bytes.c_str()};
  const Library library(library_path);
  const GilRelease released;
  std::array<char, 300> error{};
  void* tokenizer = library.new_tokenizer(&settings, error.data(), error.size());
  if (tokenizer == nullptr) throw Error(concat("llguidance cannot index this vocabulary: ", error.data()));
  new (self) TokenIndex{library, {tokenizer, library.free_tokenizer}, static_cast<int>(count) - 1};
}

/// Less the place in our grammar, which the caller never saw.
std::string cause_of(std::string_view error) {
  constexpr std::size_t kMostLetters = 300;
  constexpr std::string_view kInPattern = "\nerror: ";
  const auto has = [](std::string_view text, std::string_view part) { return text.find(part) != text.npos; };
  if (error.starts_with("NoExtension")) return "nothing that this model can write matches it";
  const bool is_in_pattern = has(error, kInPattern);
  if (is_in_pattern) {
    error.remove_prefix(error.find(kInPattern) + kInPattern.size());
  } else if (const std::size_t end = error.find_first_not_of("0123456789()", 3);
             error.starts_with("at ") && end != error.npos && error.substr(end).starts_with(": ")) {
    error.remove_prefix(end + 2);
  }
  error = error.substr(0, error.find('\n'));
  if (has(error, "coerce_one_of")) return "the alternatives of a oneOf may overlap; use anyOf";
  if (has(error, "fuel") || has(error, "TooComplex")) return "it is too complex; simplify it";
  return concat(is_in_pattern ? "bad pattern: " : "", error.substr(0, kMostLetters));
}

class Matcher final : public Grammar {
 public:
  Matcher(const TokenIndex& index, const std::string& grammar, std::string field, std::vector<std::int32_t> end_ids)
      : index_(index), field_(std::move(field)), end_ids_(std::move(end_ids)) {
    // An object of 1,000 optional properties takes 4,007.
    constexpr std::size_t kMostItemsInRow = 16384;
    std::erase_if(end_ids_, [&](std::int32_t token) { return token < 0 || token >= index.width; });
    MatcherSettings settings;
    library().set_defaults(&settings, index.tokenizer.get());
    settings.stderr_log_level = 0;
    settings.max_items_in_row = kMostItemsInRow;
    settings.verbose_errors = false;
    matcher_ = library().new_matcher(&settings, "llguidance", grammar.c_str());
  }

  Matcher(const Matcher& other)
      : index_(other.index_),
        field_(other.field_),
        end_ids_(other.end_ids_),
        mask_(other.mask_),
        matcher_(library().clone_matcher(other.matcher_)) {}
  Matcher& operator=(const Matcher&) = delete;
  ~Matcher() override { library().free_matcher(matcher_); }

  const TokenMask& mask() const override { return mask_; }
  std::unique_ptr<Grammar> fork() const override { return std::make_unique<Matcher>(*this); }

  bool advance(std::int32_t token) override {
    if (library().consume_token(matcher_, token) != 0 || !library().is_stopped(matcher_)) make_mask();
    return !library().is_stopped(matcher_);
  }

  // An error stays in the matcher, for the next mask to report.
  void pass(std::int32_t token) override { library().consume_token(matcher_, token); }

  void make_mask() {
    mask_.resize(mask_words(index_.width + 1));
    if (library().compute_mask(matcher_, mask_.data(), mask_.size() * sizeof(std::uint32_t)) != 0) {
      const char* error = library().get_error(matcher_);
      throw InvalidArgumentError(concat(field_, " cannot be enforced: ", cause_of(error == nullptr ? "" : error)));
    }
    mask_.resize(mask_words(index_.width));
    if (!library().is_accepting(matcher_)) return;
    for (const std::int32_t token : end_ids_) mask_[token / 32] |= 1U << (token % 32);
  }

 private:
  const Library& library() const { return index_.library; }

  TokenIndex index_;
  std::string field_;
  std::vector<std::int32_t> end_ids_;
  TokenMask mask_;
  void* matcher_ = nullptr;
};

void compile(SharedGrammar* self, const TokenIndex& index, const std::string& grammar, std::string field,
             std::vector<std::int32_t> end_ids) {
  const GilRelease released;
  auto matcher = std::make_shared<Matcher>(index, grammar, std::move(field), std::move(end_ids));
  matcher->make_mask();
  new (self) SharedGrammar{std::move(matcher)};
}

nb::object after(const SharedGrammar& self, std::int32_t token) {
  std::unique_ptr<Grammar> next = self.grammar->fork();
  if (!next->advance(token)) return nb::none();
  return nb::cast(SharedGrammar{std::move(next)});
}

}  // namespace

void bind_grammars(nb::module_& module) {
  nb::class_<TokenIndex>(module, "TokenIndex")
      .def("__init__", index_tokens, nb::arg("library"), nb::arg("tokens"), nb::arg("lengths"));
  nb::class_<SharedGrammar>(module, "Grammar", "A place in a grammar, which never changes.")
      .def("__init__", compile, nb::arg("index"), nb::arg("grammar"), nb::arg("field"), nb::arg("end_ids"),
           "Compiles without the GIL. Errors name `field`. `end_ids` are allowed wherever the reply is complete.")
      .def("after", after, nb::arg("token"), nb::sig("def after(self, token: int) -> Grammar | None"),
           "None if nothing may follow.")
      .def_prop_ro("mask", [](const SharedGrammar& self) {
        const TokenMask& mask = self.grammar->mask();
        return nb::bytes(mask.data(), mask.size() * sizeof(std::uint32_t));
      });
}

}  // namespace tailrace::bindings
