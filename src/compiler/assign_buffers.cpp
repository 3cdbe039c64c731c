#include "compiler/assign_buffers.h"

#include <algorithm>
#include <climits>
#include <cstring>
#include <unordered_map>
#include <unordered_set>

#include "compiler/arena.h"
#include "ir/ops.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;

constexpr int kNone = -1;
constexpr int kForever = INT_MAX;

// Memory that one value, or a line of values that overwrite each other, lives in.
struct Buffer {
  ValueId first_value = kNoValue;
  int begin = 0;  // the first and last instructions that use it
  int end = 0;
  int output = kNone;
};

class BufferPlanner {
 public:
  explicit BufferPlanner(const Program& program)
      : graph_(program.graph),
        buffer_of_(graph_.value_count(), kNone),
        last_use_(graph_.value_count(), kNone) {
    const std::vector<Instruction>& instructions = program.instructions;
    for (int step = 0; step < std::ssize(instructions); ++step) {
      for (ValueId operand : instructions[step].operands)
        last_use_[base_of(graph_, operand)] = step;
      for (ValueId result : instructions[step].results) last_use_[result] = step;
    }
    for (ValueId output : graph_.outputs()) last_use_[base_of(graph_, output)] = kForever;

    for (int step = 0; step < std::ssize(instructions); ++step) {
      if (instructions[step].kind == Instruction::Kind::ExchangeWait) continue;
      for (ValueId result : instructions[step].results) place(instructions[step], step, result);
    }
    for (int i = 0; i < std::ssize(graph_.outputs()); ++i) {
      buffers_[buffer_of_[base_of(graph_, graph_.outputs()[i])]].output = i;
    }
  }

  const std::vector<Buffer>& buffers() const { return buffers_; }
  int buffer_of(ValueId value) const { return buffer_of_[value]; }

 private:
  // The buffer of an operand that `result` may overwrite.
  int reusable_buffer(const Instruction& instruction, int step, ValueId result) const {
    const Node& node = graph_.producer(result);
    const Values& operands = instruction.operands;
    size_t candidates = node.op->has(kInPlace) ? 1 : 0;
    if (node.op->has(kElementwise)) candidates = operands.size();
    for (size_t i = 0; i < candidates; ++i) {
      const ValueId base = base_of(graph_, operands[i]);
      const int buffer = buffer_of_[base];
      if (buffer == kNone || last_use_[base] != step || overwritten_at_[buffer] == step ||
          !is_dense(graph_, operands[i]) ||
          size_of(graph_.dtype(base)) != size_of(graph_.dtype(result))) {
        continue;
      }
      const auto reads_it = [&](ValueId other) { return base_of(graph_, other) == base; };
      if (std::count_if(operands.begin(), operands.end(), reads_it) == 1) return buffer;
    }
    return kNone;
  }

  void place(const Instruction& instruction, int step, ValueId result) {
    int buffer = reusable_buffer(instruction, step, result);
    if (buffer == kNone) {
      buffer = static_cast<int>(buffers_.size());
      buffers_.push_back({result, step});
      overwritten_at_.push_back(kNone);
    }
    overwritten_at_[buffer] = step;
    buffers_[buffer].end = last_use_[result];
    buffer_of_[result] = buffer;
  }

  const Graph& graph_;
  std::vector<int> buffer_of_;  // by value
  std::vector<int> last_use_;
  std::vector<Buffer> buffers_;
  std::vector<int> overwritten_at_;  // by buffer
};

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

// Fills in class_of, and gives the position of one device of each class.
std::vector<int> classify_devices(Program& program) {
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
  std::vector<int> representatives;
  std::unordered_map<uint64_t, int> classes;
  for (int position = 0; position < program.mesh.size(); ++position) {
    const auto [entry, is_new] = classes.try_emplace(signatures[position], std::ssize(classes));
    if (is_new) representatives.push_back(position);
    program.class_of.push_back(entry->second);
  }
  return representatives;
}

DeviceClass plan_arena(const Graph& graph, const std::vector<Buffer>& buffers, int position,
                       int64_t alignment) {
  DeviceClass plan{std::vector<int64_t>(buffers.size())};
  Arena arena;
  std::multimap<int, std::pair<int64_t, int64_t>> live;  // by last use: offset and length
  for (size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    if (buffer.output != kNone) continue;
    for (; !live.empty() && live.begin()->first < buffer.begin; live.erase(live.begin())) {
      arena.release(live.begin()->second.first, live.begin()->second.second);
    }
    const int64_t bytes = graph.layout(buffer.first_value).element_count(position) *
                          size_of(graph.dtype(buffer.first_value));
    const int64_t length = ceil_div(bytes, alignment) * alignment;
    plan.offsets[i] = arena.take(length);
    live.emplace(buffer.end, std::pair(plan.offsets[i], length));
  }
  plan.arena_bytes = arena.size();
  return plan;
}

}  // namespace

void assign_buffers(Program& program, const Target& target) {
  program.storage.assign(program.graph.value_count(), {});
  store_inputs_and_constants(program);
  const BufferPlanner planner(program);
  for (ValueId value = 0; value < program.graph.value_count(); ++value) {
    const int buffer = planner.buffer_of(value);
    if (buffer == kNone) continue;
    const int output = planner.buffers()[buffer].output;
    program.storage[value] = output == kNone ? Storage{Storage::Kind::Temporary, buffer}
                                             : Storage{Storage::Kind::Output, output};
  }
  for (int position : classify_devices(program)) {
    program.classes.push_back(
        plan_arena(program.graph, planner.buffers(), position, target.alignment));
  }
}

}  // namespace shardwise::compiler
