#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"

namespace shardwise::test {

// Reads what ir::to_string writes, with layouts on `mesh`. Types may be left out where the shape
// rule gives them:
//
//   %0 = parameter : float32[4,6] <x, _>
//   %1 = exp %0
//   return %1
ir::Graph parse_graph(std::string_view text, const Mesh& mesh = {});

// Reads "<x, _, x*y(3,0,1,1), y(0:4,2:6)>".
Layout parse_layout(std::string_view text, const Mesh& mesh, const Shape& shape);

// `text` without indents and blank lines, to compare with what is printed.
std::string lines(std::string_view text);

}  // namespace shardwise::test
