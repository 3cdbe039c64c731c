#include "execution/marked_launch.h"

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "base/dtype.h"
#include "compiler/rewrite.h"
#include "execution/launch.h"
#include "execution/memory_limit.h"
#include "execution/run_ahead.h"
#include "ir/batch.h"
#include "ir/call.h"

namespace shardwise::execution {
namespace {

thread_local Step current_step;

template <class E>
struct Refusal final : E, StepRefusal {
  explicit Refusal(const E& error) : E(error) {}
};

HeldTensors held_beside(const std::vector<Contents>& inputs) {
  HeldTensors held;
  if (current_step.beside.empty()) return held;
  std::unordered_set<const Resident*> counted;
  for (const Contents& contents : inputs) counted.insert(contents.resident.get());
  for (const ValuePtr& value : current_step.beside) {
    const ResidentPtr resident = contents_of(resolve(value)).resident;
    if (resident && value->type->bytes() > kMaxTinyBytes && counted.insert(resident.get()).second) {
      held.push_back({"kept for the optimizer", *value->type, resident->sharding.layout()});
    }
  }
  return held;
}

// What a launch takes while it is queued: its uploads and, on a plugin, its results.
int64_t early_bytes(const Compiled& compiled, const std::vector<Contents>& inputs) {
  DeviceBytes bytes(compiled.mesh());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Program::Port& port = compiled.input_ports()[i];
    if (inputs[i].source && !port.packed_offset) bytes.add(port.type.dtype, port.layout);
  }
  for (const Program::Port& port : compiled.output_ports()) {
    if (compiled.mesh().plugin() && !port.donor) bytes.add(port.type.dtype, port.layout);
  }
  return bytes.most();
}

struct Admitted {
  CompiledPtr compiled;
  std::optional<QueuedCall> memory;  // under a limit
};

Admitted within_limit(const Computation& computation, const Values& inputs) {
  const std::vector<Contents> contents = contents_of(inputs);
  CompiledPtr compiled = computation.program_for(inputs, contents);
  if (!computation.memory_limit()) return {std::move(compiled)};
  const LimitedLaunch launch{computation, inputs, contents, held_beside(contents)};
  const LimitedLaunch::Attempt attempt = launch.within_limit(std::move(compiled), true);
  if (attempt.fits) {
    return {attempt.compiled,
            QueuedCall{*computation.memory_limit(),
                       attempt.compiled->peak_with(launch.held, attempt.vendor_peak),
                       early_bytes(*attempt.compiled, contents)}};
  }
  throw launch.refusal("shard_module", attempt, "leanest schedule found needs",
                       "Split those over more devices, keep no outputs but the loss, use "
                       "microbatches or a smaller batch");
}

ir::Attrs without_demands(const ir::Op& op, const ir::Attrs& attrs) {
  if (&op == &ir::ops::batch)
    return {
        {"memory_limit", int64_t{0}}, {"microbatches", int64_t{1}}, {"schedule", std::string()}};
  const ir::Graph& body = *attrs.get<ir::Region>("body");
  ir::Graph result;
  compiler::rewrite(body, result, [&](ir::Node node, const ir::Values& operands) {
    if (marks_a_batch(*node.op, node.attrs)) node.attrs = without_demands(*node.op, node.attrs);
    return compiler::copy_node(body, result, node, operands);
  });
  return attrs.with("body", std::make_shared<const ir::Graph>(std::move(result)));
}

template <class E>
[[noreturn]] void refuse(const E& error, const std::vector<NodePtr>& markers) {
  const auto lock = lock_graph();
  for (const NodePtr& node : markers) node->attrs = without_demands(*node->op, node->attrs);
  throw Refusal<E>(error);
}

}  // namespace

StepScope::StepScope(Step step) : outer_(std::exchange(current_step, std::move(step))) {}
StepScope::~StepScope() { current_step = std::move(outer_); }
const Step& StepScope::current() { return current_step; }

std::vector<ResidentPtr> launch_marked(const Computation& computation, const Values& inputs,
                                       const std::vector<bool>& is_spent,
                                       std::vector<NodePtr> markers) {
  Admitted admitted;
  try {
    admitted = within_limit(computation, inputs);
  } catch (const MemoryLimitError& error) {
    refuse(error, markers);
  } catch (const ShardingError& error) {
    refuse(error, markers);
  }
  markers.clear();  // they refer to the inputs
  const auto& [compiled, memory] = admitted;
  Backend& backend = backend_of(compiled->mesh());
  if (memory) wait_for_earlier_calls(backend, memory->limit, memory->early);
  std::vector<ResidentPtr> results = launch_on(*compiled, inputs, is_spent);
  if (memory) note_queued(backend, *memory);
  return results;
}

bool is_a_step(const ir::Graph& graph) {
  return std::ranges::any_of(graph.nodes(), [&](const ir::Node& node) {
    const bool is_embedding = node.op->has(ir::kLooksUp) && is_float(graph.dtype(node.results[0]));
    return node.op->has(ir::kHeavy) || is_embedding || node.op->factors == nullptr;
  });
}

bool marks_a_batch(const ir::Op& op, const ir::Attrs& attrs) {
  if (&op != &ir::ops::call) return &op == &ir::ops::batch;
  return std::ranges::any_of(attrs.get<ir::Region>("body")->nodes(), [](const ir::Node& node) {
    return marks_a_batch(*node.op, node.attrs);
  });
}

}  // namespace shardwise::execution
