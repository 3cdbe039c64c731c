#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "base/reducer.h"
#include "base/shape.h"
#include "shardwise/sharding.h"

namespace shardwise::ir {

class Graph;

// A graph that a node holds, such as the body of a loop.
using Region = std::shared_ptr<const Graph>;

// The named constants of a node. Names are string literals.
//
//   Attrs{{"axes", Ints{0, 2}}, {"reducer", Reducer::Sum}}
class Attrs {
 public:
  using Value = std::variant<int64_t, double, std::string, Ints, DType, Reducer, Sharding, Region>;
  using Entry = std::pair<std::string_view, Value>;

  Attrs() = default;
  Attrs(std::initializer_list<Entry> entries);

  // A copy in which `name` has this value.
  Attrs with(std::string_view name, Value value) const;

  template <class T>
  const T& get(std::string_view name) const {
    return std::get<T>(at(name));
  }
  int64_t integer(std::string_view name) const { return get<int64_t>(name); }
  bool flag(std::string_view name) const { return integer(name) != 0; }
  double real(std::string_view name) const { return get<double>(name); }
  const Ints& ints(std::string_view name) const { return get<Ints>(name); }
  const std::string& text(std::string_view name) const { return get<std::string>(name); }

  // Sorted by name.
  const std::vector<Entry>& entries() const;

  uint64_t hash() const { return hash_; }
  bool operator==(const Attrs& other) const;

 private:
  explicit Attrs(std::vector<Entry> entries);
  const Value& at(std::string_view name) const;

  std::shared_ptr<const std::vector<Entry>> entries_;
  uint64_t hash_ = 0;
};

}  // namespace shardwise::ir
