#include "compiler/pipeline/assemble.h"

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "compiler/rewrite.h"
#include "ir/ops.h"
#include "mesh/stages.h"
#include "program/views.h"

namespace shardwise::compiler {
namespace {

using namespace ir;
using Role = FlatGraph::Role;
using Stored = TaskGraph::Stored;

// How far back from a result the buffer that it updates is looked for.
constexpr int kLongestUpdate = 8;

// What a task reads and writes, by the values of the flat graph.
struct Ports {
  struct Output {
    ValueId value = kNoValue;
    int buffer = 0;
    std::optional<int> donor;
  };

  Values inputs;
  std::vector<int> reads;
  std::vector<Output> outputs;
};

class Assembler {
 public:
  Assembler(const FlatGraph& flat, const Assignment& assignment,
            const std::vector<TaskOutline>& tasks, const std::vector<TaskGraph>& graphs)
      : flat_(flat),
        graph_(flat.graph),
        assignment_(assignment),
        tasks_(tasks),
        graphs_(graphs),
        task_of_(flat.nodes.size(), kNoTask),
        ports_(tasks.size()) {
    for (int task = 0; task < std::ssize(tasks); ++task) {
      for (const NodeId id : tasks[task].nodes) task_of_[id] = task;
    }
    for (const FlatGraph::Carry& carry : flat.carries) {
      firsts_[carry.given] = firsts_[carry.last] = first_of(carry.first);
    }
  }

  Pipeline run(const Mesh& mesh, const CompileTask& compile) {
    const Program& signature = flat_.signature;
    pipeline_ = {.inputs = signature.inputs,
                 .outputs = signature.outputs,
                 .packed_bytes = signature.packed_bytes + int64_t{sizeof(int64_t)},
                 .trip_offset = signature.packed_bytes,
                 .mesh = mesh,
                 .stage_mesh = signature.mesh,
                 .chunks = std::max(assignment_.model_chunks, 1)};
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      for (const Stored& stored : graphs_[task].reads) read(task, stored);
    }
    for (const FlatGraph::Carry& carry : flat_.carries) add_update(carry);
    add_inputs_and_outputs();
    give_donors();

    for (int task = 0; task < std::ssize(tasks_); ++task) {
      const TaskOutline& outline = tasks_[task];
      pipeline_.tasks.push_back(
          {outline.kind, outline.stage, outline.chunk, {}, ports_[task].reads});
      for (const Ports::Output& output : ports_[task].outputs) {
        pipeline_.tasks.back().writes.push_back(output.buffer);
      }
      const std::vector<NodeId> nodes = nodes_of(task);
      pipeline_.tasks.back().program = compile(task, key_of(ports_[task], nodes),
                                               [&] { return program_of(ports_[task], nodes); });
    }
    return std::move(pipeline_);
  }

 private:
  struct Home {
    int buffer = 0;
    int writer = kNoTask;
  };

  // The value that owns the memory of a carry.
  ValueId first_of(ValueId value) const {
    const auto found = firsts_.find(value);
    return found != firsts_.end() ? found->second : value;
  }

  std::optional<int64_t> packed_offset_of(ValueId value) const {
    const Role role = flat_.info_of(value).role;
    if (role == Role::Trip) return pipeline_.trip_offset;
    if (role != Role::Input) return std::nullopt;
    return flat_.signature.inputs[graph_.producer(value).attrs.integer("index")].packed_offset;
  }

  int new_buffer(ValueId value, int stage) {
    pipeline_.buffers.push_back({graph_.type(value), graph_.layout(value), stage,
                                 flat_.info_of(value).loop != FlatGraph::kNoLoop,
                                 graph_.producer(value).source});
    last_readers_.push_back(kNoTask);
    return static_cast<int>(pipeline_.buffers.size()) - 1;
  }

  // An input that may go anywhere goes to `stage`.
  Home& home_of(const Stored& stored, int stage) {
    const auto [entry, is_new] = homes_.try_emplace({first_of(stored.value), stored.task});
    Home& home = entry->second;
    if (!is_new) return home;
    const ValueId value = entry->first.value;
    const NodeId id = graph_.producer_id(base_of(graph_, value));
    home.writer = stored.task != kNoTask ? stored.task : task_of_[id];
    if (home.writer != kNoTask) {
      stage = tasks_[home.writer].stage;
    } else if (assignment_.chunks[id] != Assignment::kAnywhere) {
      stage = assignment_.stage_of(id);
    }
    home.buffer = new_buffer(value, stage);
    if (home.writer != kNoTask) ports_[home.writer].outputs.push_back({value, home.buffer});
    return home;
  }

  int buffer_on(int stage, const Stored& stored) {
    const Home home = home_of(stored, stage);
    const int from = pipeline_.buffers[home.buffer].stage;
    if (from == stage) return home.buffer;
    const auto [copy, is_new] = copies_.try_emplace({home.buffer, stage});
    if (!is_new) return copy->second;
    copy->second = new_buffer(first_of(stored.value), stage);

    // What one task writes travels together. So do the results of the loops of one segment.
    const FlatGraph::NodeInfo& info = flat_.info_of(stored.value);
    const bool is_result = info.role == Role::Result;
    const auto [entry, is_first] =
        transfers_.try_emplace({is_result, is_result ? info.segment : home.writer, from, stage},
                               pipeline_.transfers.size());
    if (is_first) pipeline_.transfers.push_back({from, stage});
    pipeline_.transfers[entry->second].reads.push_back(home.buffer);
    pipeline_.transfers[entry->second].writes.push_back(copy->second);
    return copy->second;
  }

  // Returns the index among the task's inputs.
  int add_input(int task, ValueId value, int buffer) {
    Ports& ports = ports_[task];
    ports.inputs.push_back(value);
    ports.reads.push_back(buffer);
    if (buffer != Pipeline::kPacked) last_readers_[buffer] = std::max(last_readers_[buffer], task);
    return static_cast<int>(ports.reads.size()) - 1;
  }

  void read(int task, const Stored& stored) {
    add_input(
        task, stored.value,
        packed_offset_of(stored.value) ? Pipeline::kPacked : buffer_on(tasks_[task].stage, stored));
  }

  int input_for(int task, ValueId value, int buffer) {
    const std::vector<int>& reads = ports_[task].reads;
    const auto found = std::ranges::find(reads, buffer);
    return found != reads.end() ? static_cast<int>(found - reads.begin())
                                : add_input(task, value, buffer);
  }

  void add_update(const FlatGraph::Carry& carry) {
    const int task = task_of_[graph_.producer_id(base_of(graph_, carry.next))];
    for (const NodeId id : carry.updates) {
      ensure(task_of_[id] == task || task_of_[id] == kNoTask, "two tasks update one carry");
    }
    const int buffer = home_of({carry.first}, tasks_[task].stage).buffer;
    ensure(pipeline_.buffers[buffer].stage == tasks_[task].stage, "a carry changes its stage");
    ports_[task].outputs.push_back({carry.next, buffer, input_for(task, carry.given, buffer)});
  }

  int stage_of(int buffer) const { return pipeline_.buffers[buffer].stage; }

  void add_inputs_and_outputs() {
    std::vector<Mesh> stages;
    stages.reserve(stage_count(pipeline_.mesh));
    for (int stage = 0; stage < stage_count(pipeline_.mesh); ++stage) {
      stages.push_back(shardwise::stage_of(pipeline_.mesh, stage));
    }
    for (size_t i = 0; i < pipeline_.outputs.size(); ++i) {
      Program::Port& port = pipeline_.outputs[i];
      const Stored output{graph_.outputs()[i]};
      int stage = assignment_.output_stages[i].value_or(stage_of(home_of(output, 0).buffer));
      if (port.donor) {
        const int home = stage_of(home_of({graph_.inputs()[*port.donor]}, stage).buffer);
        if (assignment_.is_heir[i]) stage = home;
        if (home != stage) port.donor.reset();
      }
      pipeline_.output_buffers.push_back(buffer_on(stage, output));
      port.layout.mesh = stages[stage];
    }
    for (size_t i = 0; i < pipeline_.inputs.size(); ++i) {
      Program::Port& port = pipeline_.inputs[i];
      const int buffer =
          port.packed_offset ? Pipeline::kPacked : home_of({graph_.inputs()[i]}, 0).buffer;
      pipeline_.input_buffers.push_back(buffer);
      port.layout.mesh = stages[port.packed_offset ? 0 : stage_of(buffer)];
    }
  }

  // The input of a task that `value` is an update of, like a gradient that it reduces or scales.
  std::optional<int> input_updated_by(const Ports& ports, ValueId value) const {
    const ValueId result = value;
    for (int depth = 0; depth < kLongestUpdate; ++depth) {
      const Node& node = graph_.producer(value);
      if (!node.op->has(kElementwise) && !node.is(ops::exchange)) break;
      const auto large = std::ranges::find_if(
          node.operands, [&](ValueId x) { return !flat_.is_scalar(base_of(graph_, x)); });
      if (large == node.operands.end()) break;
      value = *large;
      const auto found = std::ranges::find(ports.inputs, value);
      if (found == ports.inputs.end()) continue;
      if (graph_.type(value) != graph_.type(result) ||
          graph_.layout(value) != graph_.layout(result))
        break;
      return static_cast<int>(found - ports.inputs.begin());
    }
    return std::nullopt;
  }

  void give_donors() {
    std::set<int> kept(pipeline_.input_buffers.begin(), pipeline_.input_buffers.end());
    kept.insert(pipeline_.output_buffers.begin(), pipeline_.output_buffers.end());
    kept.insert(Pipeline::kPacked);
    std::map<int, int> donors;  // inputs of the pipeline, by the buffers of their heirs
    for (size_t i = 0; i < pipeline_.outputs.size(); ++i) {
      const std::optional<int>& donor = pipeline_.outputs[i].donor;
      if (donor) donors[pipeline_.output_buffers[i]] = *donor;
    }
    for (int task = 0; task < std::ssize(tasks_); ++task) {
      if (tasks_[task].loop != FlatGraph::kNoLoop) continue;
      Ports& ports = ports_[task];
      for (Ports::Output& output : ports.outputs) {
        if (const auto found = donors.find(output.buffer); found != donors.end()) {
          const int buffer = pipeline_.input_buffers[found->second];
          if (last_readers_[buffer] > task) continue;
          output.donor = input_for(task, graph_.inputs()[found->second], buffer);
        } else if (const std::optional<int> input = input_updated_by(ports, output.value)) {
          const int buffer = ports.reads[*input];
          if (kept.contains(buffer) || last_readers_[buffer] > task) continue;
          output.donor = input;
          kept.insert(buffer);
        }
      }
    }
  }

  // An output may be a view that the task itself does not read.
  std::vector<NodeId> nodes_of(int task) const {
    std::vector<NodeId> nodes = graphs_[task].nodes;
    for (const Ports::Output& output : ports_[task].outputs) {
      const int64_t end = std::ssize(nodes);
      for (NodeId id = graph_.producer_id(output.value);
           graph_.node(id).op->has(kView) && !contains(nodes, id);
           id = graph_.producer_id(graph_.node(id).operands[0])) {
        nodes.insert(nodes.begin() + end, id);
      }
    }
    return needed_among(nodes, ports_[task]);
  }

  // A task need not compute a value that only later ones read, if those compute it again.
  std::vector<NodeId> needed_among(const std::vector<NodeId>& nodes, const Ports& ports) const {
    std::unordered_set<NodeId> wanted;
    for (const Ports::Output& output : ports.outputs)
      wanted.insert(graph_.producer_id(output.value));
    std::vector<NodeId> needed;
    for (auto id = nodes.rbegin(); id != nodes.rend(); ++id) {
      if (!wanted.contains(*id)) continue;
      needed.push_back(*id);
      for (const ValueId x : graph_.node(*id).operands) wanted.insert(graph_.producer_id(x));
    }
    std::ranges::reverse(needed);
    return needed;
  }

  // A digest of all that program_of reads.
  Digest key_of(const Ports& ports, const std::vector<NodeId>& nodes) {
    Hasher hasher;
    numbers_.resize(graph_.value_count());
    int count = 0;
    const auto define = [&](ValueId value) {
      numbers_[value] = count++;
      hasher.add(static_cast<int>(graph_.dtype(value))).add(graph_.shape(value));
      hasher.add(graph_.layout(value).hash());
    };
    hasher.add(ports.inputs.size()).add(nodes.size()).add(pipeline_.packed_bytes);
    for (const ValueId value : ports.inputs) {
      define(value);
      hasher.add(packed_offset_of(value).value_or(-1));
    }
    for (const NodeId id : nodes) {
      const Node& node = graph_.node(id);
      hasher.add(node.op->name).add(node.attrs.hash()).add(node.source.hash()).add(node.reason);
      hasher.add(reinterpret_cast<uintptr_t>(flat_.nodes[id].body.get())).add(node.operands.size());
      for (const ValueId x : node.operands) hasher.add(numbers_[x]);
      for (const ValueId y : node.results) define(y);
    }
    for (const Ports::Output& output : ports.outputs) {
      hasher.add(numbers_[output.value]).add(output.donor.value_or(-1));
    }
    return hasher.digest();
  }

  Unscheduled program_of(const Ports& ports, const std::vector<NodeId>& nodes) const {
    Unscheduled result{{.mesh = flat_.signature.mesh, .platform = flat_.signature.platform}};
    Program& program = result.program;
    Graph& graph = program.graph;
    std::unordered_map<ValueId, ValueId> now;
    for (const ValueId value : ports.inputs) {
      graph.set_layout(now[value] = graph.add_input(graph_.type(value)), graph_.layout(value));
      program.inputs.push_back({graph_.type(value), graph_.layout(value), packed_offset_of(value)});
      if (packed_offset_of(value)) program.packed_bytes = pipeline_.packed_bytes;
    }
    const auto copy_of = [&](ValueId value) {
      const Node copy{&ops::copy, {}, {}, {value}, graph_.producer(value).source};
      return copy_node(graph_, graph, copy, {now.at(value)})[0];
    };
    const auto add = [&](const Node& node) {
      Values operands;
      for (const ValueId x : node.operands) {
        // A loop overwrites its carries, so none may be an input.
        const bool is_carry = node.is(ops::repeat) && operands.size() < node.results.size();
        const bool is_input = graph.producer(now.at(x)).is(ops::parameter);
        operands.push_back(is_carry && is_input ? copy_of(x) : now.at(x));
      }
      const Values results = copy_node(graph_, graph, node, operands);
      for (size_t i = 0; i < results.size(); ++i) now[node.results[i]] = results[i];
    };
    for (const NodeId id : nodes) {
      add(graph_.node(id));
      if (flat_.nodes[id].body) result.bodies.push_back(flat_.nodes[id].body);
    }

    Values outputs;
    std::set<ValueId> taken;
    for (const Ports::Output& output : ports.outputs) {
      const bool is_own = taken.insert(base_of(graph, now.at(output.value))).second;
      outputs.push_back(is_own ? now.at(output.value) : copy_of(output.value));
      program.outputs.push_back(
          {graph_.type(output.value), graph_.layout(output.value), {}, output.donor});
    }
    graph.set_outputs(std::move(outputs));
    return result;
  }

  const FlatGraph& flat_;
  const Graph& graph_;
  const Assignment& assignment_;
  const std::vector<TaskOutline>& tasks_;
  const std::vector<TaskGraph>& graphs_;
  std::vector<int> task_of_;  // by node
  std::vector<Ports> ports_;  // by task
  std::unordered_map<ValueId, ValueId> firsts_;
  std::map<Stored, Home> homes_;
  std::map<std::pair<int, int>, int> copies_;  // by buffer and stage
  std::map<std::tuple<bool, int, int, int>, size_t> transfers_;
  std::vector<int> last_readers_;  // by buffer
  std::vector<int> numbers_;       // by value, inside the task that key_of is at
  Pipeline pipeline_;
};

}  // namespace

Pipeline assemble(const FlatGraph& flat, const Assignment& assignment,
                  const std::vector<TaskOutline>& tasks, const std::vector<TaskGraph>& graphs,
                  const Mesh& mesh, const CompileTask& compile) {
  return Assembler(flat, assignment, tasks, graphs).run(mesh, compile);
}

}  // namespace shardwise::compiler
