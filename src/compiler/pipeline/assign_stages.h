#pragma once

#include <optional>
#include <vector>

#include "compiler/pipeline/balance_chunks.h"
#include "compiler/pipeline/followers.h"
#include "compiler/pipeline/nested_cuts.h"
#include "compiler/pipeline/stage_request.h"
#include "compiler/pipeline/units.h"

namespace shardwise::compiler {

// Where the nodes of a FlatGraph run.
struct Assignment {
  static constexpr int kAnywhere = -1;

  // By node. A Local node is kAnywhere, and so is an input that goes to whichever stage first reads
  // it.
  std::vector<int> chunks;
  std::vector<int> stages;  // by chunk
  int model_chunks = 0;     // any later ones only hold pinned tensors

  std::vector<std::optional<int>> output_stages;  // of the outputs that must be on one
  std::vector<bool> is_heir;  // by output: whether it must be on its donor's stage

  int stage_of(ir::NodeId id) const { return stages[chunks[id]]; }
};

// Work runs where its weights are. The units are balanced over the stages, and every other node
// goes where the fewest bytes then travel, which for a transformer cuts only the residual stream.
class StageAssigner {
 public:
  // `inputs` say which of them are donated. `link_rate` is in bytes per second between stages.
  StageAssigner(const FlatGraph& flat, const Units& units, const std::vector<Input>& inputs,
                Pins pins, int stages, double link_rate);

  Assignment assign(const ChunkOptions& options) const;

  // Whether any weight has yet to get its stage, and whether no tensor has one.
  bool has_open_units() const;
  bool is_all_open() const { return is_all_open_; }

  // Whether no other tensor has a say in the stage of an input or an output, such as zeros that
  // were folded into their readers.
  bool is_adrift(ir::ValueId value) const;

  // The loop over a stack of layers that takes most of the time, if there is one.
  const ir::Node* dominant_scan(int stages) const;

 private:
  void merge_carries();
  void add_edges(const std::vector<Input>& inputs);
  void spread_outputs(int stages);
  std::vector<int> fixed_by_units(const std::vector<int>& level_of_unit) const;
  void measure_units(double link_rate);
  void pin_units();
  void keep_light_heads_with_tables(double link_rate);
  void fix_pinned(std::vector<int>& fixed, const Chunks& chunks, Assignment& assignment) const;
  void place_unconnected(const std::vector<int>& fixed, Assignment& assignment) const;
  int vertex_of(ir::ValueId value) const;

  const FlatGraph& flat_;
  const Units& units_;
  const std::vector<Followers> followers_;  // by unit
  Pins pins_;
  std::vector<bool> is_heir_;
  bool is_all_open_ = true;
  std::vector<int> vertices_;       // by node: the node that stands for all that must stay with it
  std::vector<bool> is_connected_;  // by vertex
  NestedCuts cuts_;
  std::vector<int> unit_of_;  // by vertex
  std::vector<UnitCost> costs_;
};

}  // namespace shardwise::compiler
