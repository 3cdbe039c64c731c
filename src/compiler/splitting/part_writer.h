#pragma once

#include <map>

#include "compiler/splitting/row_parts.h"

namespace shardwise::compiler {

// Writes the nodes of one part into the body of a loop.
class PartWriter {
 public:
  // `row_numbers` says which of all rows the part has.
  PartWriter(const ir::Graph& graph, const PartRun& run, ir::Val row_numbers)
      : graph_(graph), run_(run), builder_(row_numbers.builder()), row_numbers_(row_numbers) {}

  void give(const Need& need, ir::Val value) { made_.insert_or_assign(need, value); }

  // The work's inputs must have been given, or else their whole values.
  void write(const PartWork& work);

  ir::Val get(const Need& need);

 private:
  ir::Vals part_of(const ir::Node& node, const NodeSplit& split);
  ir::Vals part_of_loop(const ir::Node& node, const NodeSplit& split, ir::Vals operands);
  ir::Attrs attrs_for(const ir::Node& node, const Share& result) const;
  ir::Val indices(int64_t length, const Share& rows);

  const ir::Graph& graph_;
  const PartRun& run_;
  ir::Builder& builder_;
  const ir::Val row_numbers_;
  std::map<Need, ir::Val> made_;
};

}  // namespace shardwise::compiler
