#pragma once

#include <nanobind/nanobind.h>

#include <algorithm>
#include <limits>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace tailrace::bindings {

namespace nb = nanobind;

/// Takes over a new reference from Python's C API, or throws the error that a null stands for.
inline nb::object checked(PyObject* result) {
  if (result == nullptr) throw nb::python_error();
  return nb::steal(result);
}

/// Messages quote files' contents and paths, which need not be UTF-8.
inline nb::str to_text(std::string_view bytes) {
  return nb::borrow<nb::str>(
      checked(PyUnicode_DecodeUTF8(bytes.data(), static_cast<Py_ssize_t>(bytes.size()), "backslashreplace")));
}

inline nb::typed<nb::list, nb::str> to_texts(const std::vector<std::string>& lines) {
  nb::typed<nb::list, nb::str> texts;
  for (const std::string& line : lines) texts.append(to_text(line));
  return texts;
}

/// Accepts lone surrogates too.
inline std::string from_text(const nb::str& text) {
  const nb::bytes bytes(checked(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "surrogatepass")));
  return {bytes.c_str(), bytes.size()};
}

/// The nearest `int` to a Python integer of any size.
struct Narrowed {
  int value;
  bool exact;
};

inline Narrowed narrow(nb::handle integer) {
  using Limits = std::numeric_limits<int>;
  int overflow = 0;
  const long long wide = PyLong_AsLongLongAndOverflow(integer.ptr(), &overflow);
  if (wide == -1 && PyErr_Occurred() != nullptr) throw nb::python_error();
  if (overflow != 0) return {overflow > 0 ? Limits::max() : Limits::min(), false};
  const auto value = static_cast<int>(std::clamp<long long>(wide, Limits::min(), Limits::max()));
  return {value, value == wide};
}

inline std::string out_of_range(std::string_view name, nb::handle integer) {
  // Python refuses to print integers of thousands of digits.
  const bool printable = nb::cast<int>(checked(PyNumber_Index(integer.ptr())).attr("bit_length")()) <= 256;
  return std::string(name) + " holds " + (printable ? nb::str(integer).c_str() : "a huge number") +
         ", which is out of range: it must fit in 32 bits.";
}

/// A property whose setter converts any object itself. `takes` is the type that the stub gives it.
template <typename Class, typename Getter, typename Setter>
void def_converted(nb::class_<Class>& type, const char* name, const char* takes, Getter getter, Setter setter) {
  const std::string signature = concat("def ", name, "(self, value: ", takes, ", /) -> None");
  type.def_prop_rw(name, getter, setter, nb::for_setter(nb::sig(signature.c_str())));
}

template <typename Class>
void def_text(nb::class_<Class>& type, const char* name, std::string Class::*field) {
  type.def_prop_ro(name, [field](const Class& self) { return to_text(self.*field); });
}

template <typename Class, typename Base>
void def_writable_text(nb::class_<Class>& type, const char* name, std::string Base::*field) {
  type.def_prop_rw(
      name, [field](const Class& self) { return to_text(self.*field); },
      [field](Class& self, const nb::str& text) { self.*field = from_text(text); });
}

}  // namespace tailrace::bindings
