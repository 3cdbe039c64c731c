#include "compiler/scheduling/assign_buffers.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "compiler/scheduling/arena.h"
#include "compiler/scheduling/donation.h"
#include "compiler/scheduling/footprint.h"
#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

constexpr int kNone = -1;

// Finds the chains of values that overwrite each other. Each chain is a Temporary, unless it ends
// in an output.
class AliasChains {
 public:
  AliasChains(const Program& program, const Target& target)
      : graph_(program.graph),
        instructions_(program.instructions),
        last_use_(last_uses(graph_, instructions_)),
        written_at_(graph_.value_count()),
        chain_of_(graph_.value_count(), kNone) {
    const std::vector<bool> is_unstored = unstored_iotas(graph_);
    for (int step = 0; step < std::ssize(instructions_); ++step) {
      if (instructions_[step].kind == Instruction::Kind::ExchangeWait) continue;
      for (ValueId result : instructions_[step].results) {
        if (!is_unstored[result]) place(step, result);
      }
      const int64_t scratch = scratch_of(graph_, instructions_[step], target);
      if (instructions_[step].body || scratch > 0) chains_.push_back({step, step, {}, scratch});
    }
    for (const Donation& donation : donations_of(program)) spare(donation);
  }

  std::vector<Temporary> take() { return std::move(chains_); }

 private:
  // The chain of an operand that `result` may overwrite.
  int chain_to_join(int step, ValueId result) const {
    const Instruction& instruction = instructions_[step];
    if (instruction.body) return chain_of_[instruction.operands[result - instruction.results[0]]];
    for (ValueId operand : instruction.operands) {
      const ValueId base = base_of(graph_, operand);
      const int chain = chain_of_[base];
      if (chain != kNone && last_use_[base] == step && chains_[chain].values.back() == base &&
          can_overwrite(graph_, instruction, result, base)) {
        return chain;
      }
      if (instruction.kind != Instruction::Kind::Fused) break;
    }
    return kNone;
  }

  void place(int step, ValueId result) {
    int chain = chain_to_join(step, result);
    if (chain == kNone) {
      chain = static_cast<int>(chains_.size());
      chains_.push_back({step});
    }
    chains_[chain].values.push_back(result);
    chains_[chain].end = last_use_[result];
    chain_of_[result] = chain;
    written_at_[result] = step;
  }

  // Cuts off the part of the heir's chain that comes while the donor is still needed.
  void spare(const Donation& donation) {
    const int death = last_use_[donation.donor];
    const auto is_safe = [&](ValueId value) {
      const Instruction& writer = instructions_[written_at_[value]];
      if (writer.body || written_at_[value] < death) return false;
      return written_at_[value] > death || can_overwrite(graph_, writer, value, donation.donor);
    };
    Temporary& chain = chains_[chain_of_[donation.heir]];
    const auto cut = std::find_if(chain.values.begin(), chain.values.end(), is_safe);
    ensure(cut != chain.values.end(), "a donor would be overwritten while it is needed");
    if (cut == chain.values.begin()) return;
    Temporary rest{written_at_[*cut], chain.end, Values(cut, chain.values.end())};
    chain.values.erase(cut, chain.values.end());
    chain.end = last_use_[chain.values.back()];
    chains_.push_back(std::move(rest));
  }

  const Graph& graph_;
  const std::vector<Instruction>& instructions_;
  const std::vector<int> last_use_;  // by value
  std::vector<int> written_at_;
  std::vector<int> chain_of_;
  std::vector<Temporary> chains_;
};

// A chain that ends in an output lives in that output's memory. The others become temporaries, in
// the order of their starts.
void store_results(Program& program, const Target& target) {
  const Graph& graph = program.graph;
  std::vector<int> output_of(graph.value_count(), kNone);
  for (int i = 0; i < std::ssize(graph.outputs()); ++i) {
    output_of[base_of(graph, graph.outputs()[i])] = i;
  }
  program.temporaries.clear();
  for (Temporary& chain : AliasChains(program, target).take()) {
    const int output = chain.values.empty() ? kNone : output_of[chain.values.back()];
    const Storage storage = output == kNone
                                ? Storage{Storage::Kind::Temporary, std::ssize(program.temporaries)}
                                : Storage{Storage::Kind::Output, output};
    for (ValueId value : chain.values) program.storage[value] = storage;
    if (chain.values.empty()) program.instructions[chain.begin].body_arena = storage.index;
    if (output == kNone) program.temporaries.push_back(std::move(chain));
  }
  // A donor gets its output's Storage, so that kernels can tell that they work in place.
  for (const Donation& donation : donations_of(program)) {
    program.storage[donation.donor] = {Storage::Kind::Output, donation.output};
  }
}

void store_inputs_and_constants(Program& program) {
  for (const Node& node : program.graph.nodes()) {
    Storage& storage = program.storage[node.results[0]];
    if (node.is(ops::parameter)) {
      const int64_t index = node.attrs.integer("index");
      const std::optional<int64_t>& packed = program.inputs[index].packed_offset;
      storage =
          packed ? Storage{Storage::Kind::Packed, *packed} : Storage{Storage::Kind::Input, index};
    } else if (node.is(ops::constant)) {
      const int64_t bits = node.attrs.integer("bits");
      storage = {Storage::Kind::Constant, std::ssize(program.constants)};
      program.constants.resize(storage.index + sizeof bits);
      std::memcpy(&program.constants[storage.index], &bits, sizeof bits);
    }
  }
}

void classify_devices(Program& program) {
  std::vector<uint64_t> signatures(program.mesh.size());
  std::unordered_set<uint64_t> seen;
  for (ValueId value = 0; value < program.graph.value_count(); ++value) {
    const Layout& layout = program.graph.layout(value);
    for (const Cuts& cuts : layout.dims) {
      if (!cuts.is_split() || !seen.insert(hash_combine(layout.mesh.hash(), cuts.hash())).second) {
        continue;
      }
      for (int position = 0; position < program.mesh.size(); ++position) {
        const int64_t extent = cuts.parts()[cuts.part_at(layout.mesh, position)].size();
        signatures[position] = hash_combine(signatures[position], extent);
      }
    }
  }
  for (const Instruction& instruction : program.instructions) {
    for (int position = 0; instruction.body && position < program.mesh.size(); ++position) {
      signatures[position] =
          hash_combine(signatures[position], instruction.body->class_of[position]);
    }
  }
  std::unordered_map<uint64_t, int> classes;
  for (int position = 0; position < program.mesh.size(); ++position) {
    const auto [entry, is_new] = classes.try_emplace(signatures[position], std::ssize(classes));
    if (is_new) program.classes.push_back({position});
    program.class_of.push_back(entry->second);
  }
}

int64_t bytes_of(const Program& program, const Temporary& temporary, int position) {
  if (temporary.scratch_bytes > 0) return temporary.scratch_bytes;
  if (temporary.values.empty()) {
    const Program& body = *program.instructions[temporary.begin].body;
    return body.classes[body.class_of[position]].arena_bytes;
  }
  const ValueId value = temporary.values[0];
  const Layout& layout = program.graph.layout(value);
  // On a plugin, every shard is padded to the largest.
  const int64_t elements =
      program.platform.is_plugin() ? layout.largest_box() : layout.element_count(position);
  return elements * size_of(program.graph.dtype(value));
}

void plan_arena(const Program& program, DeviceClass& devices, int64_t alignment) {
  devices.offsets.clear();
  devices.lengths.clear();
  Arena arena;
  __int128 in_use = 0;
  __int128 most_in_use = 0;
  std::multimap<int, size_t> live;  // by last use
  for (const Temporary& temporary : program.temporaries) {
    for (; !live.empty() && live.begin()->first < temporary.begin; live.erase(live.begin())) {
      arena.release(devices.offsets[live.begin()->second], devices.lengths[live.begin()->second]);
      in_use -= devices.lengths[live.begin()->second];
    }
    live.emplace(temporary.end, devices.offsets.size());
    const int64_t bytes = bytes_of(program, temporary, devices.position);
    devices.lengths.push_back(ceil_div(bytes, alignment) * alignment);
    devices.offsets.push_back(arena.take(devices.lengths.back()));
    most_in_use = std::max(most_in_use, in_use += devices.lengths.back());
  }
  // A plugin chooses its own offsets, and leaves few holes.
  devices.arena_bytes =
      program.platform.is_plugin() ? static_cast<int64_t>(most_in_use) : arena.size();
}

}  // namespace

void assign_buffers(Program& program, const Target& target) {
  program.storage.assign(program.graph.value_count(), {});
  program.constants.clear();
  store_inputs_and_constants(program);
  store_results(program, target);
  if (program.classes.empty()) classify_devices(program);
  for (DeviceClass& devices : program.classes) {
    if (!program.platform.is_plugin() || &devices == program.classes.data()) {
      plan_arena(program, devices, target.alignment);
    } else {  // its shards are padded to the same sizes
      const int position = devices.position;
      devices = program.classes.front();
      devices.position = position;
    }
  }
}

void drop_idle_copies(Program& program) {
  const auto is_idle = [&](const Instruction& instruction) {
    const Node& node = program.graph.node(instruction.nodes[0]);
    if (instruction.nodes.size() > 1 || !node.is(ops::copy)) return false;
    const Storage& from = program.storage[base_of(program.graph, node.operands[0])];
    const Storage& to = program.storage[node.results[0]];
    return from.kind == to.kind && from.index == to.index;
  };
  std::vector<int> kept_before(program.instructions.size());
  std::vector<Instruction> kept;
  for (size_t step = 0; step < kept_before.size(); ++step) {
    kept_before[step] = static_cast<int>(kept.size());
    if (!is_idle(program.instructions[step])) kept.push_back(std::move(program.instructions[step]));
  }
  program.instructions = std::move(kept);
  // No temporary begins or ends with an idle copy.
  for (Temporary& temporary : program.temporaries) {
    temporary.begin = kept_before[temporary.begin];
    temporary.end = kept_before[temporary.end];
  }
}

}  // namespace shardwise::compiler
