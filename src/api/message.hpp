// Builds error messages.
#pragma once

#include <initializer_list>
#include <ostream>
#include <sstream>
#include <type_traits>

#include "narrowcast/scheme.hpp"
#include "narrowcast/status.hpp"
#include "narrowcast/tensor.hpp"

namespace narrowcast::api {

template <class Enum>
std::string_view name_in(Enum value, std::initializer_list<const char*> names) {
  const auto index = static_cast<size_t>(value);
  return index < names.size() ? names.begin()[index] : "";
}

inline void print(std::ostream& stream, const Dims& dims) {
  stream << '[';
  for (int i = 0; i < dims.rank(); ++i) stream << (i > 0 ? ", " : "") << dims[i];
  stream << ']';
}

inline void print(std::ostream& stream, const Block& block) {
  stream << '(' << block.rows << ", " << block.columns << ')';
}

template <class T>
void print(std::ostream& stream, const T& value) {
  if constexpr (std::is_enum_v<T>) {
    stream << name(value);
  } else {
    stream << value;
  }
}

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (print(stream, parts), ...);
  return stream.str();
}

template <class... Parts>
[[gnu::cold, gnu::noinline]] Status invalid(const Parts&... parts) {
  return {StatusCode::invalid_argument, text(parts...)};
}

}  // namespace narrowcast::api
