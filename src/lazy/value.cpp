#include "lazy/value.h"

#include <pthread.h>

#include "base/error.h"
#include "ir/call.h"
#include "ir/ops.h"
#include "lazy/cross_process_id.h"
#include "lazy/pending.h"
#include "lazy/placeholder.h"
#include "lazy/scopes.h"
#include "mesh/stages.h"

namespace shardwise::lazy {
namespace {

// The mutex is constant-initialized and never destroyed, so it can be used at any time.
std::mutex graph_mutex;

// A child must not inherit the lock from a thread that it does not have.
[[maybe_unused]] const int kForkHandlers = pthread_atfork(
    [] { graph_mutex.lock(); }, [] { graph_mutex.unlock(); }, [] { graph_mutex.unlock(); });

void join_tapes(Lineage& lineage, const std::shared_ptr<TransformRun>& tape) {
  if (!tape || !tape->is_open) return;
  if (!lineage.is_taped() || tape->serial < lineage.tape->serial) lineage.tape = tape;
}

// A body may use what an enclosing function traces; that becomes an operand of its node.
void join_traces(std::string_view name, std::shared_ptr<TransformRun>& trace,
                 const std::shared_ptr<TransformRun>& other) {
  if (trace == other) return;
  const bool are_two = trace != nullptr;
  if (!trace || other->serial > trace->serial) trace = other;
  if (!are_two || trace->body_of != nullptr) return;
  fail<StateError>(
      "{}: the operands are traced by two different calls of jit. Pass tensors between jitted "
      "functions as arguments and results.",
      name);
}

// Joins `mesh` with that of a sharding constraint, or with those of the constraints in a body.
void join_constraints(std::string_view name, std::optional<Mesh>& mesh, const ir::Op& op,
                      const ir::Attrs& attrs) {
  if (&op == &ir::ops::constrain || &op == &ir::ops::call) {
    join_meshes(name, mesh, attrs.get<Sharding>("sharding").mesh());
    return;
  }
  for (const ir::Attrs::Entry& entry : attrs.entries()) {
    const auto* body = std::get_if<ir::Region>(&entry.second);
    if (body == nullptr) continue;
    for (const ir::Node& node : (*body)->nodes())
      join_constraints(name, mesh, *node.op, node.attrs);
  }
}

// Needs the lock.
Lineage lineage_of(std::string_view name, const Node& node) {
  Lineage lineage;
  join_constraints(name, lineage.mesh, *node.op, node.attrs);
  for (const ValuePtr& operand : node.operands) {
    const Lineage& inherited = operand->lineage;
    join_meshes(name, lineage.mesh, inherited.mesh);
    join_tapes(lineage, inherited.tape);
    lineage.is_tiny &=
        operand->contents.resident ? operand->type->bytes() <= kMaxTinyBytes : inherited.is_tiny;
    lineage.is_placeholder |= inherited.is_placeholder;
    check_not_escaped(name, *operand);
    if (inherited.trace) join_traces(name, lineage.trace, inherited.trace);
  }
  return lineage;
}

// Needs the lock.
ValuePtr make_result(const NodePtr& node, int index, const Lineage& lineage) {
  auto value = std::make_shared<Value>(
      std::shared_ptr<const TensorType>(node->types, &(*node->types)[index]), lineage);
  value->serial = node->serial;
  value->contents.producer = node;
  node->results[index] = value;
  note_pending(value);
  return value;
}

}  // namespace

std::unique_lock<std::mutex> lock_graph() { return std::unique_lock(graph_mutex); }

uint64_t next_serial() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

Value::Value(std::shared_ptr<const TensorType> type, Lineage lineage)
    : type(std::move(type)), lineage(std::move(lineage)) {
  this->lineage.is_tiny &= this->type->bytes() <= kMaxTinyBytes;
}

// Only the outermost destructor on a thread lets go of anything, so a chain of any length needs no
// stack.
Value::~Value() {
  thread_local std::vector<std::shared_ptr<void>>* work_list = nullptr;
  std::shared_ptr<void> upstream = std::move(contents.producer);
  if (!upstream) upstream = std::move(original);
  if (!upstream) return;
  if (work_list != nullptr) {
    work_list->push_back(std::move(upstream));
    return;
  }
  std::vector<std::shared_ptr<void>> work;
  work_list = &work;
  upstream.reset();
  while (!work.empty()) {
    upstream = std::move(work.back());
    work.pop_back();
    upstream.reset();
  }
  work_list = nullptr;
}

Values add_node(std::string_view name, const ir::Op& op, Values operands, ir::Attrs attrs,
                ir::Types types, Source source) {
  return add_node(name, op, std::move(operands), std::move(attrs),
                  std::make_shared<const ir::Types>(std::move(types)), source);
}

Values add_node(std::string_view name, const ir::Op& op, Values operands, ir::Attrs attrs,
                std::shared_ptr<const ir::Types> types, Source source) {
  const auto node = std::make_shared<Node>();
  node->op = &op;
  node->attrs = std::move(attrs);
  node->operands = std::move(operands);
  node->results.resize(types->size());
  node->types = std::move(types);
  node->source = source;

  Values results(node->results.size());
  const auto lock = lock_graph();
  Lineage lineage = lineage_of(name, *node);
  CaptureScope* const capture = CaptureScope::current();
  if (capture != nullptr) join_traces(name, lineage.trace, capture->run());
  node->cross_process_id = node_id(*node, lineage);
  for (int i = 0; i < results.size(); ++i) {
    results[i] = make_result(node, i, lineage);
    results[i]->cross_process_id = result_id(*node);
    if (capture != nullptr) capture->note(results[i]);
  }
  return results;
}

ValuePtr result_of(const NodePtr& node, int index) {
  if (ValuePtr value = node->results[index].lock()) return value;
  return make_result(node, index, lineage_of(node->op->name, *node));
}

ValuePtr virtual_value(std::shared_ptr<const HostSource> source,
                       std::optional<Sharding> upload_layout) {
  auto value = std::make_shared<Value>(std::make_shared<const TensorType>(source->type()),
                                       Lineage{.is_placeholder = is_absent(*source)});
  value->contents.source = std::move(source);
  if (upload_layout) {
    value->lineage.mesh = upload_layout->mesh().all_stages();
    value->upload_layout = std::move(upload_layout);
    const auto lock = lock_graph();
    if (!value->lineage.is_placeholder)
      value->cross_process_id = upload_id(*value->type, *value->upload_layout);
    note_pending(value);
  }
  return value;
}

ValuePtr resident_value(ResidentPtr resident, std::optional<Mesh> mesh) {
  if (mesh && mesh->stage()) mesh = Mesh(mesh->all_stages());
  auto value = std::make_shared<Value>(
      std::make_shared<const TensorType>(resident->array->type()),
      Lineage{.mesh = std::move(mesh), .is_placeholder = is_absent(*resident->array)});
  value->contents.resident = std::move(resident);
  return value;
}

ValuePtr tracer_for(const Value& argument, std::shared_ptr<TransformRun> trace) {
  return std::make_shared<Value>(argument.type,
                                 Lineage{.mesh = argument.lineage.mesh, .trace = std::move(trace)});
}

ValuePtr alias_for(ValuePtr argument, std::shared_ptr<TransformRun> tape) {
  auto value = std::make_shared<Value>(argument->type, argument->lineage);
  if (!value->lineage.is_taped()) value->lineage.tape = std::move(tape);
  value->original = std::move(argument);
  return value;
}

ValuePtr donated_value(const Value& donor) {
  auto value = std::make_shared<Value>(donor.type, Lineage{.mesh = donor.lineage.mesh});
  value->is_donated = true;
  return value;
}

const ValuePtr& resolve(const ValuePtr& value) {
  const ValuePtr* found = &value;
  while ((*found)->original) found = &(*found)->original;
  return *found;
}

Contents contents_of(const ValuePtr& value) {
  const auto lock = lock_graph();
  return resolve(value)->contents;
}

std::vector<Contents> contents_of(const Values& values) {
  std::vector<Contents> contents;
  contents.reserve(values.size());
  const auto lock = lock_graph();
  for (const ValuePtr& value : values) contents.push_back(resolve(value)->contents);
  return contents;
}

void check_not_escaped(std::string_view name, const Value& value) {
  if (value.is_donated) {
    fail<StateError>(
        "{}: a tensor of shape {} was donated to a jitted function, and has no value any more. Use "
        "the result that replaced it, or leave it out of `donate`.",
        name, to_string(value.type->shape));
  }
  if (!value.lineage.trace || value.lineage.trace->is_open) return;
  fail<StateError>(
      "{}: a tensor of shape {} escaped from the function that {} traced, and has no value. "
      "Return it from that function instead of storing it.",
      name, to_string(value.type->shape), value.lineage.trace->tracer_name());
}

void join_meshes(std::string_view name, std::optional<Mesh>& mesh,
                 const std::optional<Mesh>& other) {
  if (!other) return;
  if (!mesh) {
    mesh = other->all_stages();
  } else if (!can_meet(*mesh, *other)) {
    const bool has_stages = !mesh->stages().empty() || !other->stages().empty();
    fail<ShardingError>(
        "{}: the tensors are on {} and on {}, whose {} differ. Move one to the other's mesh "
        "with shard.",
        name, mesh->to_string(), other->to_string(), has_stages ? "devices or stages" : "devices");
  }
}

}  // namespace shardwise::lazy
