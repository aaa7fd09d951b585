#pragma once

#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

namespace tailrace {

/// An object as a pickle describes it. Objects may be shared and may hold themselves.
struct PickleValue {
  enum class Kind : std::uint8_t {
    /// None, a float or bytes.
    other,
    /// Booleans too.
    integer,
    text,
    tuple,
    list,
    /// A dict or an OrderedDict. Keys and values take turns in `items`.
    dict,
    /// A class or function, of which `text` is the full name.
    global,
    /// A call that was not made. `items` are the function and its arguments.
    call,
    /// `items` holds the id of an object that is stored outside the pickle.
    persistent,
  };

  Kind kind = Kind::other;
  std::int64_t integer = 0;
  std::string text = {};
  std::vector<const PickleValue*> items = {};
};

/// Parses protocols 1 to 5 into plain data. Nothing is imported or called.
class Pickle {
 public:
  /// Throws CheckpointError, naming `file`, for damage and for any global that `is_known` rejects.
  Pickle(std::string_view bytes, const std::string& file, bool (*is_known)(std::string_view global));
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  const PickleValue& root() const { return *root_; }

 private:
  std::deque<PickleValue> values_;
  const PickleValue* root_;
};

}  // namespace tailrace
