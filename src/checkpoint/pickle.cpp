#include "checkpoint/pickle.h"

#include <charconv>
#include <map>

#include "checkpoint/advice.h"
#include "checkpoint/field_reader.h"

namespace tailrace {
namespace {

using Kind = PickleValue::Kind;

/// A tensor takes some 30 opcodes. This bounds the memory that a damaged file can claim.
constexpr int kMostOpcodes = 5'000'000;
constexpr std::size_t kLongestName = 200;
constexpr std::string_view kOrderedDict = "collections.OrderedDict";

/// As Python's pickletools names them.
enum class Opcode : std::uint8_t {
  mark = '(',
  empty_tuple = ')',
  stop = '.',
  binfloat = 'G',
  binbytes = 'B',
  short_binbytes = 'C',
  decimal_int = 'I',
  binint = 'J',
  binint1 = 'K',
  decimal_long = 'L',
  binint2 = 'M',
  none = 'N',
  binpersid = 'Q',
  reduce = 'R',
  binunicode = 'X',
  empty_list = ']',
  append = 'a',
  build = 'b',
  global = 'c',
  appends = 'e',
  binget = 'h',
  long_binget = 'j',
  binput = 'q',
  long_binput = 'r',
  setitem = 's',
  tuple = 't',
  setitems = 'u',
  empty_dict = '}',
  proto = 0x80,
  tuple1 = 0x85,
  tuple2 = 0x86,
  tuple3 = 0x87,
  newtrue = 0x88,
  newfalse = 0x89,
  long1 = 0x8a,
  short_binunicode = 0x8c,
  stack_global = 0x93,
  memoize = 0x94,
  frame = 0x95,
};

/// The pickle machine, without the parts that run code.
class Parser {
 public:
  Parser(std::string_view bytes, const std::string& file, bool (*is_known)(std::string_view),
         std::deque<PickleValue>& values)
      : fields_(bytes, file, "its pickle"), file_(file), is_known_(is_known), values_(values) {}

  const PickleValue* parse() {
    for (int count = 0; count < kMostOpcodes; ++count) {
      const auto opcode = static_cast<Opcode>(fields_.number(1));
      if (opcode == Opcode::stop) return &top();
      if (!push_literal(opcode) && !push_container(opcode) && !use_memo(opcode)) step(opcode);
    }
    throw unsupported(concat("is longer than ", kMostOpcodes, " opcodes"));
  }

 private:
  using Items = std::vector<const PickleValue*>;

  bool push_literal(Opcode opcode) {
    switch (opcode) {
      case Opcode::none:
        return push({});
      case Opcode::binfloat:
        return push_skipped(8);
      case Opcode::short_binbytes:
        return push_skipped(fields_.number(1));
      case Opcode::binbytes:
        return push_skipped(fields_.number(4));
      case Opcode::newfalse:
        return push({Kind::integer, 0});
      case Opcode::newtrue:
        return push({Kind::integer, 1});
      case Opcode::binint1:
        return push({Kind::integer, static_cast<std::int64_t>(fields_.number(1))});
      case Opcode::binint2:
        return push({Kind::integer, static_cast<std::int64_t>(fields_.number(2))});
      case Opcode::binint:
        return push({Kind::integer, signed_number(4)});
      case Opcode::long1:
        return push({Kind::integer, signed_number(fields_.number(1))});
      case Opcode::decimal_int:
      case Opcode::decimal_long:
        return push({Kind::integer, decimal_number()});
      case Opcode::short_binunicode:
        return push({Kind::text, 0, std::string(fields_.bytes(fields_.number(1)))});
      case Opcode::binunicode:
        return push({Kind::text, 0, std::string(fields_.bytes(fields_.number(4)))});
      default:
        return false;
    }
  }

  bool push_container(Opcode opcode) {
    switch (opcode) {
      case Opcode::empty_dict:
        return push({Kind::dict});
      case Opcode::empty_list:
        return push({Kind::list});
      case Opcode::empty_tuple:
        return push({Kind::tuple});
      case Opcode::tuple1:
        return push({.kind = Kind::tuple, .items = pop(1)});
      case Opcode::tuple2:
        return push({.kind = Kind::tuple, .items = pop(2)});
      case Opcode::tuple3:
        return push({.kind = Kind::tuple, .items = pop(3)});
      case Opcode::tuple:
        return push({.kind = Kind::tuple, .items = pop_to_mark()});
      case Opcode::binpersid:
        return push({.kind = Kind::persistent, .items = pop(1)});
      default:
        return false;
    }
  }

  bool use_memo(Opcode opcode) {
    if (opcode == Opcode::memoize) {
      memo_.emplace(memo_.size(), &top());
    } else if (opcode == Opcode::binput || opcode == Opcode::long_binput) {
      memo_[fields_.number(opcode == Opcode::binput ? 1 : 4)] = &top();
    } else if (opcode == Opcode::binget || opcode == Opcode::long_binget) {
      const auto found = memo_.find(fields_.number(opcode == Opcode::binget ? 1 : 4));
      require(found != memo_.end(), "recalls an object that it never stored");
      stack_.push_back(found->second);
    } else {
      return false;
    }
    return true;
  }

  void step(Opcode opcode) {
    switch (opcode) {
      case Opcode::proto:
        fields_.bytes(1);
        return;
      case Opcode::frame:
        fields_.bytes(8);
        return;
      case Opcode::mark:
        return marks_.push_back(stack_.size());
      case Opcode::append:
        return extend(Kind::list, pop(1));
      case Opcode::appends:
        return extend(Kind::list, pop_to_mark());
      case Opcode::setitem:
        return extend(Kind::dict, pop(2));
      case Opcode::setitems:
        return extend(Kind::dict, pop_to_mark());
      case Opcode::global: {
        const std::string_view module = line();
        return push_global(module, line());
      }
      case Opcode::stack_global: {
        const Items parts = pop(2);
        return push_global(parts[0]->text, parts[1]->text);
      }
      case Opcode::reduce:
        return push_call(pop(2));
      case Opcode::build:
        // A state dict's only attribute is `_metadata`, its modules' versions.
        pop(1);
        return require(top().kind == Kind::dict, "sets the state of something other than a dict");
      default:
        throw unsupported(concat("has opcode ", static_cast<int>(opcode), ", which no state dict needs"));
    }
  }

  CheckpointError unsupported(const std::string& complaint) const {
    return CheckpointError(
        concat(file_, " is not a plain state dict: its pickle ", complaint, ". ", kSaveAsSafetensors, "."));
  }

  void require(bool holds, const char* complaint) const {
    if (!holds) throw damaged(file_, concat("its pickle ", complaint));
  }

  std::string_view line() {
    const std::string_view text = fields_.bytes(fields_.rest().find('\n'));
    fields_.bytes(1);
    return text;
  }

  std::int64_t signed_number(std::size_t size) {
    require(size <= 8, "has an integer of more than 64 bits");
    if (size == 0) return 0;
    const std::size_t spare_bits = 64 - 8 * size;
    return static_cast<std::int64_t>(fields_.number(size) << spare_bits) >> spare_bits;
  }

  std::int64_t decimal_number() {
    const std::string_view text = line();
    std::int64_t value = 0;
    require(std::from_chars(text.data(), text.data() + text.size(), value).ec == std::errc(),
            "has an unreadable integer");
    return value;
  }

  bool push(PickleValue value) {
    stack_.push_back(&values_.emplace_back(std::move(value)));
    return true;
  }

  bool push_skipped(std::uint64_t bytes) {
    fields_.bytes(bytes);
    return push({});
  }

  void push_global(std::string_view module, std::string_view name) {
    const std::string full_name =
        std::string(module.substr(0, kLongestName)).append(".").append(name.substr(0, kLongestName));
    if (full_name != kOrderedDict && !is_known_(full_name)) {
      throw unsupported(concat("refers to `", full_name, "`, and a checkpoint's code is never run"));
    }
    push({Kind::global, 0, full_name});
  }

  void push_call(const Items& parts) {
    require(parts[0]->kind == Kind::global && parts[1]->kind == Kind::tuple,
            "has a call without a function or arguments");
    const bool is_dict = parts[0]->text == kOrderedDict && parts[1]->items.empty();
    push(is_dict ? PickleValue{Kind::dict} : PickleValue{.kind = Kind::call, .items = parts});
  }

  void require_depth(std::size_t count) const {
    require(stack_.size() - (marks_.empty() ? 0 : marks_.back()) >= count, "uses more objects than it made");
  }

  PickleValue& top() const {
    require_depth(1);
    return *stack_.back();
  }

  Items pop(std::size_t count) {
    require_depth(count);
    Items items(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Items pop_to_mark() {
    require(!marks_.empty(), "ends a sequence that it never began");
    Items items = pop(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void extend(Kind kind, const Items& items) {
    PickleValue& container = top();
    require(container.kind == kind, "adds items to the wrong kind of object");
    require(kind != Kind::dict || items.size() % 2 == 0, "has a key without a value");
    container.items.insert(container.items.end(), items.begin(), items.end());
  }

  FieldReader fields_;
  const std::string& file_;
  bool (*is_known_)(std::string_view);
  std::deque<PickleValue>& values_;
  std::vector<PickleValue*> stack_;
  /// The stack's size at each open mark.
  std::vector<std::size_t> marks_;
  std::map<std::uint64_t, PickleValue*> memo_;
};

}  // namespace

Pickle::Pickle(std::string_view bytes, const std::string& file, bool (*is_known)(std::string_view global))
    : root_(Parser(bytes, file, is_known, values_).parse()) {}

}  // namespace tailrace
