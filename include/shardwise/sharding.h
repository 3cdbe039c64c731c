#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/dtype.h"
#include "shardwise/mesh.h"

namespace shardwise {

struct Layout;

// How one dimension is cut. With no axes it is whole; with axes alone, it is cut in blocks of
// ceil(length / parts), the first axis being major.
//
//   Spec rows = {Split{{"data"}}, Split{}};
//   Spec chosen = {Split{.axes = {"x"}, .sizes = {{2, 0, 5}}}};
struct Split {
  std::vector<std::string> axes;
  std::optional<std::vector<int64_t>> sizes;   // exactly these, one per part
  std::optional<std::vector<double>> weights;  // in proportion, by largest remainder
  bool any = false;                            // the compiler may choose

  bool operator==(const Split&) const = default;
};

// One entry per dimension. An empty spec means replicated, at any rank.
using Spec = std::vector<Split>;

// A spec, resolved against a mesh and a shape. Compares by mesh, axes and cuts.
class Sharding {
 public:
  // ShardingError if the spec does not fit; its message starts with `op`.
  Sharding(const Mesh& mesh, const Spec& spec, const Shape& shape,
           const std::string& op = "Sharding");
  explicit Sharding(Layout layout);

  const Mesh& mesh() const;
  const Shape& shape() const;

  // One entry per dimension. Resolving it again gives this sharding, or its like on another shape.
  const Spec& spec() const;

  // The length of each part of dimension `dim`, which may count from the end.
  std::vector<int64_t> sizes(int dim) const;

  // The compiler's form, in which an `any` dimension is whole. Not part of the stable interface.
  const Layout& layout() const;

  uint64_t hash() const;
  std::string to_string() const;
  bool operator==(const Sharding& other) const;

 private:
  struct Data;
  std::shared_ptr<const Data> data_;
};

}  // namespace shardwise
