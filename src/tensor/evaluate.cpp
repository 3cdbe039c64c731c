#include "tensor/evaluate.h"

#include <algorithm>
#include <exception>

#include "base/error.h"
#include "tensor/computation.h"
#include "tensor/extraction.h"
#include "tensor/impl.h"
#include "tensor/pending.h"

namespace shardwise {
namespace lazy {
namespace {

// Values that one Program computes.
struct Group {
  std::optional<Mesh> mesh;
  Values roots;
};

void check_has_value(std::string_view name, const Value& value) {
  if (!value.lineage.trace) return;
  check_not_escaped(name, value);
  fail<StateError>(
      "{}: a tensor of shape {} is being traced by {}, and has no value yet. Return it and read "
      "it outside, or choose between values with `where`.",
      name, to_string(value.type->shape), value.lineage.trace->tracer_name());
}

// Bound groups come first: what is on no mesh may be computed on their way. The rest runs apart,
// unless it is so small, like a step count, that a launch of its own would cost more.
std::vector<Group> group_by_devices(const Values& values) {
  std::vector<Group> groups;
  Values unbound;
  for (const ValuePtr& value : values) {
    const std::optional<Mesh>& mesh = value->lineage.mesh;
    if (!mesh) {
      unbound.push_back(value);
      continue;
    }
    auto group = std::find_if(groups.begin(), groups.end(), [&](const Group& other) {
      return other.mesh->has_same_devices(*mesh);
    });
    if (group == groups.end()) group = groups.insert(group, Group{mesh, {}});
    group->roots.push_back(value);
  }
  groups.emplace_back();
  for (ValuePtr& value : unbound) {
    (value->lineage.is_tiny ? groups.front() : groups.back()).roots.push_back(std::move(value));
  }
  return groups;
}

void store(const Values& values, const std::vector<ResidentPtr>& results) {
  std::vector<NodePtr> spent;  // freed after the lock
  const auto lock = lock_graph();
  for (size_t i = 0; i < values.size(); ++i) {
    Value& value = *values[i];
    if (value.contents.resident) continue;  // another thread was first
    value.contents.resident = results[i];
    if (value.lineage.is_taped()) {
      value.lineage.tape->taped.push_back(values[i]);
    } else {
      spent.push_back(std::move(value.contents.producer));
    }
  }
}

void launch(const Group& group) {
  auto lock = lock_graph();
  Values roots;
  for (const ValuePtr& root : group.roots) {
    if (root->contents.is_uncomputed()) roots.push_back(root);
  }
  if (roots.empty()) return;

  Extraction extraction(
      roots, [](const Value& value) { return value.original || value.contents.is_uncomputed(); });
  const Values outputs = extraction.needed_outside(roots);
  lock.unlock();

  ir::Values ids;
  ids.reserve(outputs.size());
  for (const ValuePtr& output : outputs) ids.push_back(extraction.id_of(output));
  extraction.graph.set_outputs(std::move(ids));
  store(outputs, Computation(std::move(extraction.graph), group.mesh).launch(extraction.inputs));
}

void upload(const ValuePtr& value) {
  const Contents contents = contents_of(value);
  if (!contents.source) return;
  const Layout layout = value->placement ? value->placement->layout()
                                         : Layout::replicated(Mesh(), value->type->shape);
  settle(value, contents, Sharding(layout));
}

// One value that cannot run must not hold up the others, so after a failure the halves are tried
// apart. Returns the first error.
std::exception_ptr launch_what_can_run(const Values& values) {
  try {
    make_resident("sync", values);
    return nullptr;
  } catch (const StateError&) {
    throw;  // of the process, so no value would fare better
  } catch (const Error&) {
    if (values.size() == 1) return std::current_exception();
  }
  const auto middle = values.begin() + static_cast<int64_t>(values.size() / 2);
  const std::exception_ptr first = launch_what_can_run({values.begin(), middle});
  const std::exception_ptr second = launch_what_can_run({middle, values.end()});
  return first ? first : second;
}

}  // namespace

void compute(std::string_view name, const Values& values) {
  Values uncomputed;
  {
    const auto lock = lock_graph();
    for (const ValuePtr& value : values) {
      const ValuePtr& resolved = resolve(value);
      check_has_value(name, *resolved);
      if (resolved->contents.is_uncomputed()) uncomputed.push_back(resolved);
    }
  }
  if (uncomputed.empty()) return;
  for (const Group& group : group_by_devices(uncomputed)) launch(group);
}

void make_resident(std::string_view name, const Values& values) {
  try {
    compute(name, values);
    for (const ValuePtr& value : values) upload(resolve(value));
  } catch (const Error&) {
    if (values.size() == 1) mark_refused(values.front());
    throw;
  }
}

ResidentPtr resident_of(std::string_view name, const ValuePtr& value) {
  make_resident(name, {value});
  return contents_of(value).resident;
}

void mark_refused(const ValuePtr& value) {
  const auto lock = lock_graph();
  resolve(value)->was_refused = true;
}

void flush_if_due() {
  if (!take_flush_request()) return;
  Values values = pending_values();
  std::erase_if(values, [](const ValuePtr& value) { return value->placement.has_value(); });
  launch_what_can_run(values);
  note_flushed();
}

}  // namespace lazy

void sync(const std::vector<Tensor>& tensors, bool wait) {
  const lazy::Values values = lazy::values_of(tensors);
  lazy::make_resident("sync", values);
  for (const lazy::ValuePtr& value : values) {
    const ArrayPtr array = lazy::contents_of(value).resident->array;
    if (wait || array->has_failed()) array->wait();
  }
}

void sync_all(bool wait) {
  const std::exception_ptr error = lazy::launch_what_can_run(lazy::pending_values());
  if (error) std::rethrow_exception(error);
  if (wait) lazy::backend().drain();
}

}  // namespace shardwise
