#include "execution/evaluate.h"

#include <algorithm>
#include <exception>
#include <set>
#include <unordered_map>

#include "base/error.h"
#include "base/hash.h"
#include "base/job.h"
#include "execution/auto_donation.h"
#include "execution/backends.h"
#include "execution/backlog.h"
#include "execution/calls.h"
#include "execution/consensus.h"
#include "execution/launch.h"
#include "execution/marked_launch.h"
#include "execution/ownership.h"
#include "lazy/cross_process_id.h"
#include "lazy/extraction.h"
#include "lazy/handle.h"
#include "lazy/layouts.h"
#include "lazy/pending.h"
#include "lazy/placeholder.h"
#include "mesh/hardware.h"
#include "mesh/stages.h"
#include "runtime/processes/process.h"

namespace shardwise {
namespace execution {
namespace {

using WantedStages = std::unordered_map<const Value*, int>;

// Values that one Program computes.
struct Group {
  std::optional<Mesh> mesh;
  Values roots;
};

// Groups on a mesh come first, since they may compute values on no mesh along the way. The rest
// runs apart, unless it is so small, like a step count, that a launch of its own would cost more.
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

bool is_to_compute(const Value& value) { return value.original || value.contents.is_uncomputed(); }

// What the group's roots still need, as a graph.
struct Work {
  ir::Graph graph;
  Values inputs;
  Values outputs;
  std::vector<bool> is_spent;    // by input
  Values values;                 // in a job, for each of the graph's
  std::vector<NodePtr> markers;  // of the batch

  // Which tensors are alive differs between processes. All compute what any of them needs, and
  // overwrite only what none does.
  void agree(const std::optional<Mesh>& mesh) {
    Words mine(is_spent.begin(), is_spent.end());
    mine.insert(mine.end(), graph.outputs().begin(), graph.outputs().end());
    graph.set_outputs({});
    Hasher hasher;
    graph.hash_into(hasher.add(mesh ? mesh->hash() : 0));
    std::set<ir::ValueId> united;
    for (const Words& theirs : agree_on("computation", hasher.hash(), {}, mine)) {
      for (size_t i = 0; i < is_spent.size(); ++i) is_spent[i] = is_spent[i] && theirs[i] != 0;
      united.insert(theirs.begin() + std::ssize(is_spent), theirs.end());
    }
    graph.set_outputs({united.begin(), united.end()});
    outputs.clear();
    for (ir::ValueId value : united) outputs.push_back(values[value]);
    values.clear();
  }

  // Moves the graph into the result.
  std::shared_ptr<const Computation> take_computation(const std::optional<Mesh>& mesh,
                                                      const WantedStages& wanted = {}) {
    std::vector<std::optional<int>> stages(wanted.empty() ? 0 : outputs.size());
    for (size_t i = 0; i < stages.size(); ++i) {
      const auto found = wanted.find(outputs[i].get());
      if (found != wanted.end()) stages[i] = found->second;
    }
    return computation_of(std::move(graph), mesh, is_spent, std::move(stages));
  }
};

// Under `lock`, which it gives up to wait for a thread that has claimed a part of the work.
Work extract(const Group& group, std::unique_lock<std::mutex>& lock) {
  while (true) {
    Values roots;
    for (const ValuePtr& root : group.roots) {
      if (root->contents.is_uncomputed()) roots.push_back(root);
    }
    bool is_claimed = false;
    std::optional<Extraction> extraction(std::in_place, roots, [&](const Value& value) {
      is_claimed |= value.is_launching && is_to_compute(value);
      return is_to_compute(value);
    });
    if (is_claimed) {
      extraction.reset();
      Claim::wait_for_one_to_end(lock);
      continue;
    }
    Liveness liveness = StepScope::current().stores_roots_only
                            ? Liveness{roots, std::vector<bool>(extraction->inputs.size())}
                            : liveness_of(*extraction, roots);
    Work work{.outputs = std::move(liveness.outputs), .is_spent = std::move(liveness.is_spent)};
    // Overwriting small inputs would only multiply Programs.
    for (size_t i = 0; i < work.is_spent.size(); ++i) {
      if (extraction->inputs[i]->type->bytes() <= kMaxPackedBytes) work.is_spent[i] = false;
    }
    for (const Extraction::Step& step : extraction->steps()) {
      if (step.node && marks_a_batch(*step.node->op, step.node->attrs))
        work.markers.push_back(step.node);
    }
    if (is_in_job()) work.values = extraction->all_values();
    work.graph = extraction->take_graph(work.outputs);
    work.inputs = std::move(extraction->inputs);
    return work;
  }
}

void launch(std::string_view name, const Group& group, const WantedStages& wanted) {
  if (group.mesh) check_can_run(name, *group.mesh);
  const Turn turn;
  auto lock = lock_graph();
  Work work = extract(group, lock);
  if (work.outputs.empty()) return;
  if (is_in_job()) {
    lock.unlock();
    work.agree(group.mesh);
    lock.lock();
  }
  std::optional<Claim> claim;
  if (contains(work.is_spent, true)) claim.emplace(work.outputs);
  lock.unlock();

  const bool is_marked_step = !work.markers.empty() && is_a_step(work.graph);
  const auto computation = work.take_computation(group.mesh, wanted);
  if (is_marked_step) {
    store(work.outputs,
          launch_marked(*computation, work.inputs, work.is_spent, std::move(work.markers)));
    return;
  }
  work.markers.clear();  // they refer to the inputs
  const CompiledPtr compiled = computation->program_for(work.inputs, contents_of(work.inputs));
  store(work.outputs, launch_on(*compiled, work.inputs, work.is_spent));
}

// The layouts that launching the group would give.
void rehearse(const Group& group, std::unordered_map<const Value*, Sharding>& layouts) {
  auto lock = lock_graph();
  Work work = extract(group, lock);
  if (work.outputs.empty()) return;
  lock.unlock();

  const CompiledPtr compiled =
      work.take_computation(group.mesh)->program_for(work.inputs, contents_of(work.inputs));
  for (size_t i = 0; i < work.outputs.size(); ++i) {
    const Sharding& layout = compiled->outputs[i];
    layouts.emplace(work.outputs[i].get(), compiled->is_provisional_output(i)
                                               ? on_mesh(layout, compiled->mesh())
                                               : layout);
  }
}

void compare_uploads(const Values& values) {
  std::vector<Contents> uploads;
  Hasher upload_layouts;
  for (const ValuePtr& value : values) {
    Contents contents = contents_of(value);
    if (!contents.source) continue;
    uploads.push_back(std::move(contents));
    upload_layouts.add(resolve(value)->upload_layout ? resolve(value)->upload_layout->hash() : 0);
  }
  if (!uploads.empty()) agree_on("upload", upload_layouts.hash(), uploads);
}

void make_ready(const Values& values) {
  if (std::ranges::none_of(values, awaits_its_stage)) return make_resident("sync", values);
  compute("sync", values);
  Values placed = values;
  std::erase_if(placed, awaits_its_stage);
  make_resident("sync", placed);
}

void compute_on(std::string_view name, const Values& values, const WantedStages& wanted) {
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
  for (const Group& group : group_by_devices(uncomputed)) launch(name, group, wanted);
}

void upload_now(const ValuePtr& value) {
  const Contents contents = contents_of(value);
  if (!contents.source) return;
  const Layout layout = value->upload_layout ? value->upload_layout->layout()
                                             : Layout::replicated(Mesh(), value->type->shape);
  settle(value, contents, Sharding(layout));
}

// One value that cannot run must not hold up the others, so after a failure the halves are tried
// apart. Returns the first error.
std::exception_ptr launch_what_can_run(const Values& values) {
  try {
    make_ready(values);
    return nullptr;
  } catch (const StateError&) {
    throw;  // the whole process has failed, so no value would fare better
  } catch (const PeerError&) {
    throw;
  } catch (const StepRefusal&) {
    throw;
  } catch (const Error&) {
    if (values.size() == 1) return std::current_exception();
  }
  const auto middle = values.begin() + static_cast<int64_t>(values.size() / 2);
  const std::exception_ptr first = launch_what_can_run({values.begin(), middle});
  const std::exception_ptr second = launch_what_can_run({middle, values.end()});
  return first ? first : second;
}

}  // namespace

void check_has_value(std::string_view name, const Value& value) {
  check_not_escaped(name, value);
  if (value.lineage.trace) {
    fail<StateError>(
        "{}: a tensor of shape {} is being traced by {}, and has no value yet. Return it and read "
        "it outside, or choose between values with `where`.",
        name, to_string(value.type->shape), value.lineage.trace->tracer_name());
  }
  if (value.lineage.is_placeholder) refuse_placeholder(name, *value.type);
}

void compute(std::string_view name, const Values& values) { compute_on(name, values, {}); }

void compute_for(std::string_view name, const Values& values, const std::vector<Sharding>& wanted) {
  WantedStages stages;
  for (size_t i = 0; i < values.size(); ++i) {
    const std::optional<int> stage = wanted[i].mesh().stage();
    if (stage) stages.emplace(resolve(values[i]).get(), *stage);
  }
  compute_on(name, values, stages);
}

bool awaits_its_stage(const ValuePtr& value) {
  const std::optional<Sharding>& layout = resolve(value)->upload_layout;
  return layout && is_pipeline(layout->mesh()) && contents_of(value).source;
}

void upload(const ValuePtr& value) {
  if (!awaits_its_stage(value)) upload_now(value);
}

void make_resident(std::string_view name, const Values& values) {
  try {
    compute(name, values);
    if (is_in_job()) compare_uploads(values);
    for (const ValuePtr& value : values) upload_now(resolve(value));
  } catch (const Error&) {
    if (values.size() == 1) mark_refused(values.front());
    throw;
  }
}

ResidentPtr resident_of(std::string_view name, const ValuePtr& value) {
  make_resident(name, {value});
  return contents_of(value).resident;
}

std::exception_ptr launch_pending(std::string_view name, const Values& values) {
  return launch_what_can_run(is_in_job() ? common_to_all(name, values) : values);
}

void mark_refused(const ValuePtr& value) {
  const auto lock = lock_graph();
  resolve(value)->was_refused = true;
}

std::vector<Contents> foresee(const Values& values) {
  std::vector<Contents> contents = contents_of(values);
  std::unordered_map<const Value*, Sharding> layouts;
  Values unknown;
  for (size_t i = 0; i < values.size(); ++i) {
    if (!contents[i].is_uncomputed() || !values[i]->lineage.mesh) continue;
    if (const std::optional<Sharding> promised = final_layout(values[i])) {
      layouts.emplace(values[i].get(), *promised);
    } else {
      unknown.push_back(values[i]);
    }
  }
  for (const Group& group : group_by_devices(unknown)) rehearse(group, layouts);
  for (size_t i = 0; i < values.size(); ++i) {
    const auto layout = layouts.find(values[i].get());
    if (layout == layouts.end()) continue;
    contents[i] = {.resident = absent_memory(*values[i]->type, layout->second)};
  }
  return contents;
}

bool are_finished(const std::vector<Tensor>& tensors) {
  if (devices_lost_in_fork()) return false;
  const auto lock = lock_graph();
  return std::ranges::all_of(tensors, [](const Tensor& tensor) {
    const Value& value = *resolve(tensor.impl()->binding.value);
    if (value.is_donated || value.lineage.trace || value.lineage.is_placeholder) return false;
    const ResidentPtr& resident = value.contents.resident;
    return resident && resident->array->is_done() && !resident->array->has_failed();
  });
}

void flush_if_due() {
  if (const Values values = values_to_flush_by_bytes(worth_computing); !values.empty()) {
    drain_backends();  // or queued flushes would hold what the graph did
    launch_pending("flush", values);
  }
  if (!(is_in_job() ? take_common_flush_request() : take_flush_request())) return;
  Values values = pending_values();
  std::erase_if(values, [](const ValuePtr& value) { return value->upload_layout.has_value(); });
  launch_pending("flush", values);
  note_flushed();
  take_common_flush_request();  // one that this flush's own rounds made
}

}  // namespace execution

void sync(const std::vector<Tensor>& tensors, bool wait) {
  const lazy::Values values = lazy::values_of(tensors);
  execution::make_ready(values);
  for (const lazy::ValuePtr& value : values) {
    const lazy::ResidentPtr resident = lazy::contents_of(value).resident;
    if (resident && (wait || resident->array->has_failed())) resident->array->wait();
  }
}

void sync_all(bool wait) {
  const std::exception_ptr error = execution::launch_pending("sync", lazy::pending_values());
  if (error) std::rethrow_exception(error);
  if (wait) execution::drain_backends();
}

}  // namespace shardwise
