#include "compiler/scheduling/operations.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "base/dtype.h"
#include "base/hash.h"
#include "base/lists.h"
#include "compiler/scheduling/donation.h"
#include "compiler/scheduling/footprint.h"
#include "ir/ops.h"
#include "program/cost.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Kind = Instruction::Kind;

// For each value, the last slot in which it can be read. Only donors have one.
std::vector<int> deadlines_of(const Program& program) {
  std::vector<int> written_in(program.graph.value_count());
  int slot = 0;
  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Kind::ExchangeWait) continue;
    for (ValueId result : instruction.results) written_in[result] = slot;
    ++slot;
  }
  std::vector<int> deadlines(program.graph.value_count(), INT_MAX);
  for (const Donation& donation : donations_of(program)) {
    deadlines[donation.donor] = written_in[donation.heir];
  }
  return deadlines;
}

// Whether a backend may round this product and the sum that reads it only once.
bool can_merge_with_a_sum(const Graph& graph, const Instruction& fusion, ValueId value) {
  if (!graph.producer(value).is(ops::multiply) || !is_float(graph.dtype(value)) ||
      contains(fusion.results, value)) {
    return false;
  }
  int64_t uses = 0;
  bool feeds_a_sum = false;
  for (NodeId id : fusion.nodes) {
    const Node& user = graph.node(id);
    const int64_t count = std::count(user.operands.begin(), user.operands.end(), value);
    uses += count;
    feeds_a_sum = feeds_a_sum || (count > 0 && (user.is(ops::add) || user.is(ops::subtract)));
  }
  return uses == 1 && feeds_a_sum;
}

}  // namespace

Operations::Operations(const Program& program, const Target& target)
    : graph_(program.graph), recipe_of_(graph_.value_count(), -1) {
  const Footprint footprint(graph_);
  for (ValueId value = 0; value < graph_.value_count(); ++value) {
    bytes_.push_back(footprint.bytes(value));
  }
  find_equal_exchanges(program);
  const std::vector<int> deadlines = deadlines_of(program);
  CostModel model(target.rates);
  const auto describe = [&](const Instruction& instruction) {
    Operation operation{instruction, instruction.results};
    operation.results[0] = first_equal_[operation.results[0]];
    for (ValueId base : footprint.reads_of(instruction)) {
      operation.deadline = std::min(operation.deadline, deadlines[base]);
      const Node& producer = graph_.producer(base);
      if (producer.is(ops::parameter) || producer.is(ops::constant)) continue;
      add_once(operation.reads, first_equal_[base]);
      if (can_overwrite(graph_, instruction, instruction.results[0], base)) {
        operation.overwritable.push_back(first_equal_[base]);
      }
    }
    operation.scratch_bytes = scratch_of(graph_, instruction, target);
    if (!instruction.body) operation.seconds = model.seconds(graph_, instruction);
    return operation;
  };

  for (const Instruction& instruction : program.instructions) {
    if (instruction.kind == Kind::ExchangeWait) continue;
    slots_.push_back(describe(instruction));
    const Values& results = instruction.results;
    for (size_t i = 0; i < results.size(); ++i) {
      if (instruction.body) {
        // A carry and its result are one block.
        bytes_[instruction.operands[i]] = bytes_[results[i]];
        continue;
      }
      if (instruction.kind == Kind::Fused && results.size() > 1) {
        recipes_.push_back(describe(part_of_fusion(graph_, instruction, {results[i]}, results)));
        recipes_.back().results = {results[i]};
      } else if (i == 0) {
        recipes_.push_back(slots_.back());
      }
      recipe_of_[results[i]] = static_cast<int>(recipes_.size()) - 1;
    }
  }
}

void Operations::find_equal_exchanges(const Program& program) {
  first_equal_.resize(graph_.value_count());
  std::iota(first_equal_.begin(), first_equal_.end(), 0);
  const std::vector<int> last_use = last_uses(graph_, program.instructions);
  std::vector<int> slot_of;                                // by instruction
  std::map<std::pair<ValueId, uint64_t>, ValueId> latest;  // by operand, layout and attributes
  int slot = -1;
  for (const Instruction& instruction : program.instructions) {
    const int index = static_cast<int>(slot_of.size());
    slot_of.push_back(instruction.kind == Kind::ExchangeWait ? slot : ++slot);
    const ValueId result = instruction.results[0];
    if (instruction.kind != Kind::ExchangeStart || bytes_[result] == 0) continue;
    const Node& node = graph_.producer(result);
    if (!node.is(ops::exchange)) continue;
    const auto key =
        std::pair(node.operands[0], hash_combine(graph_.layout(result).hash(), node.attrs.hash()));
    const ValueId before = std::exchange(latest.try_emplace(key, result).first->second, result);
    if (last_use[before] < index && graph_.layout(before) == graph_.layout(result) &&
        graph_.producer(before).attrs == node.attrs) {
      first_equal_[result] = first_equal_[before];
      given_evictions_.push_back({first_equal_[result], slot_of[last_use[before]] + 1});
    }
  }
}

Instruction part_of_fusion(const Graph& graph, const Instruction& fusion, const Values& wanted,
                           const Values& given) {
  Instruction part{Kind::Fused};
  Values needed = wanted;
  for (auto id = fusion.nodes.rbegin(); id != fusion.nodes.rend(); ++id) {
    if (!contains(needed, graph.node(*id).results[0])) continue;
    part.nodes.push_back(*id);
    for (ValueId operand : graph.node(*id).operands) {
      if (!contains(given, operand)) add_once(needed, operand);
    }
  }
  std::reverse(part.nodes.begin(), part.nodes.end());
  for (NodeId id : part.nodes) {
    for (ValueId operand : graph.node(id).operands) {
      if (!contains(part.nodes, graph.producer_id(operand))) add_once(part.operands, operand);
    }
    const ValueId value = graph.node(id).results[0];
    if (contains(wanted, value) ||
        (can_merge_with_a_sum(graph, part, value) && !can_merge_with_a_sum(graph, fusion, value))) {
      part.results.push_back(value);
    }
  }
  return part;
}

}  // namespace shardwise::compiler
