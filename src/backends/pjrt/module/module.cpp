#include "backends/pjrt/module/module.h"

#include <algorithm>

#include "backends/pjrt/module/barriers.h"
#include "backends/pjrt/module/ops.h"
#include "backends/pjrt/module/overwriting.h"
#include "backends/pjrt/module/packed.h"
#include "base/lists.h"
#include "ir/grouped.h"
#include "ir/while_loop.h"

namespace shardwise::pjrt {
namespace {

namespace ops = ir::ops;

TensorType block_type(DType dtype, const Layout& layout) { return {dtype, padded_shape(layout)}; }

// Writes the nodes of one graph into the open block.
class GraphWriter {
 public:
  GraphWriter(Writer& writer, const ir::Graph& graph, const Vals& inputs, const Platform& platform,
              std::vector<IndexCheck>& checks)
      : writer_(writer),
        graph_(graph),
        platform_(platform),
        checks_(checks),
        values_(graph.value_count()) {
    for (size_t i = 0; i < inputs.size(); ++i) values_[graph.inputs()[i]] = inputs[i];
  }

  Vals write_in_order() {
    for (ir::NodeId id = 0; id < graph_.node_count(); ++id) {
      if (!graph_.node(id).is(ops::parameter)) write_and_keep(id, nullptr);
    }
    return values_of(graph_.outputs());
  }

  // In the order of the Program whose graph this is.
  Vals write_instructions(const Program& program) {
    const std::map<size_t, ir::Values> barriers = barriers_of(program);
    for (size_t i = 0; i < program.instructions.size(); ++i) {
      if (const auto barrier = barriers.find(i); barrier != barriers.end()) {
        const Vals operands = values_of(barrier->second);
        keep(barrier->second,
             writer_.emit_all("stablehlo.optimization_barrier", operands, types_of(operands)));
      }
      const Instruction& instruction = program.instructions[i];
      if (instruction.kind == Instruction::Kind::ExchangeWait) continue;
      overwriting_ = overwriting_of(program, instruction).way;
      for (ir::NodeId id : instruction.nodes) write_and_keep(id, instruction.body.get());
    }
    return values_of(graph_.outputs());
  }

 private:
  // What takes no instruction, such as a view, is written where it is read: after any barrier that
  // its memory has passed through.
  Vals values_of(const ir::Values& ids) {
    Vals found;
    for (ir::ValueId id : ids) {
      found.push_back(values_[id].writer != nullptr ? values_[id]
                                                    : write(graph_.producer_id(id), nullptr)[0]);
    }
    return found;
  }

  void keep(const ir::Values& ids, const Vals& values) {
    for (size_t i = 0; i < ids.size(); ++i) values_[ids[i]] = values[i];
  }

  void write_and_keep(ir::NodeId id, const Program* body) {
    keep(graph_.node(id).results, write(id, body));
  }

  Vals write(ir::NodeId id, const Program* body) {
    const ir::Node& node = graph_.node(id);
    const Step step{writer_, graph_, node, values_of(node.operands), checks_, platform_};
    const size_t first_check = checks_.size();
    Vals results = body != nullptr ? write_loop(step, *body) : write_op(step);
    for (size_t i = 0; i < results.size(); ++i) {
      ensure(results[i].type == step.result_type(i), "a StableHLO op has the wrong type");
    }
    for (size_t i = first_check; i < checks_.size(); ++i) {
      checks_[i].site.node = id;
      if (body == nullptr) checks_[i].site.origin = &node;
    }
    return results;
  }

  Vals write_op(const Step& step) {
    const ir::Node& node = step.node;
    // The indices of a scatter are checked even if its table is empty.
    if (node.is(ops::scatter)) return {write_scatter(step)};
    const auto is_empty = [&](ir::ValueId value) {
      return graph_.layout(value).largest_box() == 0;
    };
    if (std::all_of(node.results.begin(), node.results.end(), is_empty)) {
      Vals empty;
      for (size_t i = 0; i < node.results.size(); ++i) {
        empty.push_back(full(writer_, step.result_type(i), 0));
      }
      return empty;
    }
    if (node.op->has(ir::kMarker)) return {step.operands[0]};
    if (node.is(ops::attention) || node.is(ops::attention_grad)) return write_attention(step);
    if (node.op->decompose != nullptr || node.op->has(ir::kElementwise)) return write_rowwise(step);
    if (node.is(ops::exchange)) {
      return {
          write_exchange(step.operands[0], exchange_of(graph_, node), step.to().mesh.devices())};
    }
    if (node.is(ops::gather)) return {write_gather(step)};
    if (node.is(ops::reduce)) return {write_reduce(step)};
    if (node.is(ops::cumulative)) return {write_cumulative(step)};
    if (node.is(ops::sort)) return write_sort(step);
    if (node.is(ops::top_k)) return write_top_k(step);
    if (node.is(ops::dot)) return {write_dot(step)};
    if (node.is(ops::grouped_dot) || node.is(ops::grouped_outer)) return {write_grouped(step)};
    if (node.is(ops::ragged_exchange)) return {write_ragged_exchange(step)};
    if (node.is(ops::conv) || node.is(ops::conv_input_grad) || node.is(ops::conv_weight_grad)) {
      return {write_conv(step)};
    }
    return {write_view(step)};
  }

  // An elementwise op or a composite.
  Vals write_rowwise(Step step) {
    mask_padding(step);
    if (overwriting_ == Overwriting::Way::None) return compute(step, checks_);
    step.operands = as_rows(std::move(step.operands));
    // By rows, this serves only to check the indices, and the plugin drops the rest of it.
    Val result = compute(step, checks_)[0];
    if (overwriting_ == Overwriting::Way::ByRows) {
      result = overwrite_by_rows(step.operands, [&](const Vals& parts) {
        Step part = step;
        part.operands = parts;
        std::vector<IndexCheck> repeated;
        return compute(part, repeated)[0];
      });
    }
    return {reshape(result, step.result_type().shape)};
  }

  Vals compute(const Step& step, std::vector<IndexCheck>& checks) {
    if (step.node.op->decompose == nullptr) return {write_elementwise(step)};
    const ir::Graph parts = decomposition_of(step);
    return GraphWriter(writer_, parts, step.operands, platform_, checks).write_in_order();
  }

  // The loop carries its operands, the number of trips so far, and what its body's checks found.
  Vals write_loop(const Step& step, const Program& body) {
    const TensorType number{DType::Int64, {}};
    Vals first = step.operands;
    first.push_back(own_number(writer_, {0}));
    const Val none = own_number(writer_, {kNoBadIndex});
    const size_t count = step.operands.size();

    Vals carried = writer_.arguments_like(first);
    std::vector<IndexCheck> inner;
    writer_.open_block();
    const Vals inputs(carried.begin(), carried.begin() + count);
    Vals next = GraphWriter(writer_, body.graph, inputs, platform_, inner).write_instructions(body);
    next.insert(next.end(), carried.begin() + std::ssize(next), carried.begin() + count);
    next.push_back(carried[count] + own_number(writer_, {1}));
    for (const IndexCheck& check : inner) {
      first.push_back(none);
      carried.push_back(writer_.argument(number));
      next.push_back(apply("minimum", carried.back(), check.index));
    }
    const std::string trip = writer_.close_region(carried, next);

    const Vals tested = writer_.arguments_like(first);
    const int64_t trips = step.node.attrs.integer("trips");
    writer_.open_block();
    const std::string condition = writer_.close_region(
        tested, {ir::is_conditional(step.node)
                     ? tested[0]
                     : compare(tested[count], "LT", own_number(writer_, {trips}))});

    Vals last =
        writer_.emit_all("stablehlo.while", first, types_of(first), {}, condition + ", " + trip);
    for (size_t i = 0; i < inner.size(); ++i)
      checks_.push_back({last[count + 1 + i], inner[i].site});
    last.resize(step.node.results.size());
    return last;
  }

  Writer& writer_;
  const ir::Graph& graph_;
  const Platform& platform_;
  std::vector<IndexCheck>& checks_;
  Overwriting::Way overwriting_ = Overwriting::Way::None;  // of the instruction being written
  Vals values_;  // by value; without a writer until it is kept
};

// The function of a module.
class Main {
 public:
  Main() { writer.open_block(); }

  // `heir` is the result that takes its memory.
  Val add_argument(const TensorType& type, std::optional<int> heir = std::nullopt) {
    Val argument = writer.argument(type);
    arguments_ +=
        fmt::format("{}{}: {}", arguments_.empty() ? "" : ", ", argument.name, type_text(type));
    if (heir) arguments_ += fmt::format(" {{tf.aliasing_output = {} : i32}}", *heir);
    return argument;
  }

  Module finish(const Vals& results, const std::vector<int>& devices) {
    std::string types;
    for (const Val& result : results) types += (types.empty() ? "" : ", ") + type_text(result.type);
    return {
        fmt::format("module @shardwise attributes {{mhlo.num_partitions = 1 : i32, "
                    "mhlo.num_replicas = {} : i32}} {{\n"
                    "  func.func public @main({}) -> ({}) {{\n{}  }}\n}}\n",
                    devices.size(), arguments_, types, writer.close_block("func.return", results)),
        devices, results.size()};
  }

  Writer writer;

 private:
  std::string arguments_;
};

Vals declare_inputs(Main& main, const Program& program) {
  std::vector<std::optional<int>> heirs(program.inputs.size());
  for (int i = 0; i < std::ssize(program.outputs); ++i) {
    if (const std::optional<int>& donor = program.outputs[i].donor) heirs[*donor] = i;
  }
  Vals inputs(program.inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Program::Port& port = program.inputs[i];
    if (port.packed_offset) continue;
    inputs[i] = main.add_argument(block_type(port.type.dtype, port.layout), heirs[i]);
  }
  if (program.packed_bytes > 0) unpack(main.add_argument(packed_type(program)), program, inputs);
  return inputs;
}

// Gathered, since an accelerator that emulates int64 can move it, but not reduce it to a minimum.
Val least_of_all(const Val& numbers, const Mesh& mesh) {
  const Mesh line = mesh.reshape({{"all", mesh.size()}});
  const Layout whole = Layout::replicated(line, {mesh.size(), numbers.shape()[0]});
  Layout rows = whole;
  rows.dims[0] = Cuts::even(line, {0}, mesh.size());
  const Val own = reshape(numbers, padded_shape(rows));
  return reduce(write_exchange(own, {rows, whole}, mesh.devices()), {0}, Reducer::Min);
}

bool recomputes(const Program& program) {
  return std::ranges::any_of(program.instructions, [](const Instruction& instruction) {
    return instruction.is_recomputation || (instruction.body && recomputes(*instruction.body));
  });
}

}  // namespace

Module module_of(const Program& program, bool shares_checks) {
  Main main;
  std::vector<IndexCheck> checks;
  const Vals inputs = declare_inputs(main, program);
  Vals results = GraphWriter(main.writer, program.graph, inputs, program.platform, checks)
                     .write_instructions(program);
  const std::vector<int>& devices = program.mesh.devices();
  if (!checks.empty()) {
    Vals indices;
    for (const IndexCheck& check : checks) indices.push_back(reshape(check.index, {1}));
    const Val found = concatenate(indices, 0);
    results.push_back(shares_checks ? least_of_all(found, program.mesh) : found);
  }
  Module module = main.finish(results, devices);
  for (const IndexCheck& check : checks) module.checks.push_back(check.site);
  module.recomputes = recomputes(program);
  return module;
}

Module transfer_module(DType dtype, const Layout& from, const Layout& to, bool reuses) {
  const std::vector<int> devices = united(to.mesh.devices(), from.mesh.devices());
  Main main;
  const Val x = main.add_argument(block_type(dtype, from));
  if (reuses) main.add_argument(block_type(dtype, to), 0);
  const Exchange exchange{from.without_unit_axes(), to.without_unit_axes()};
  const Val moved = to.largest_box() == 0 ? full(main.writer, block_type(dtype, to), 0)
                                          : write_exchange(x, exchange, devices);
  return main.finish({moved}, devices);
}

Module send_module(const ir::Types& blocks, const std::vector<int>& from,
                   const std::vector<int>& to) {
  Ints pairs;
  for (int64_t replica = 0; replica < std::ssize(from); ++replica) {
    pairs.insert(pairs.end(), {replica, std::ssize(from) + replica});
  }
  Main main;
  Vals results;
  for (const TensorType& block : blocks) {
    const Val x = main.add_argument(block);
    results.push_back(block.bytes() == 0
                          ? full(main.writer, block, 0)
                          : main.writer.emit("collective_permute", {x}, block,
                                             "source_target_pairs = " + matrix_text(pairs, 2)));
  }
  std::vector<int> devices = from;
  devices.insert(devices.end(), to.begin(), to.end());
  return main.finish(results, devices);
}

Module blank_module(const ir::Types& blocks, const std::vector<int>& devices) {
  Main main;
  Vals results;
  for (const TensorType& block : blocks) results.push_back(full(main.writer, block, 0));
  return main.finish(results, devices);
}

}  // namespace shardwise::pjrt
