#include "shardwise/transfer.h"

#include <algorithm>
#include <atomic>
#include <unordered_set>

#include "base/error.h"
#include "base/hash.h"
#include "base/job.h"
#include "execution/consensus.h"
#include "execution/evaluate.h"
#include "execution/launch.h"
#include "execution/ownership.h"
#include "lazy/handle.h"
#include "lazy/layouts.h"
#include "lazy/pending.h"
#include "lazy/scopes.h"
#include "tensor/annotation.h"
#include "tensor/copy.h"
#include "tensor/read_check.h"
#include "tensor/record.h"

namespace shardwise {

// Queued work holds the array, so one that is gone has been written.
struct TransferEvent::Impl {
  std::weak_ptr<Array> destination;
  bool is_in_cpu_queue = false;
  std::atomic<bool> has_succeeded = false;  // whatever writes the array next
};

namespace {

using namespace lazy;
using namespace execution;

void check_pairs(const std::vector<Tensor>& sources, const std::vector<Tensor>& destinations) {
  if (TransformScope::is_active()) {
    fail<StateError>(
        "transfer: it changes tensors in place, which jit, grad and scan cannot follow. Call it "
        "outside them.");
  }
  if (sources.size() != destinations.size()) {
    fail<ShapeError>("transfer: there are {} sources and {} destinations. Give one for each.",
                     sources.size(), destinations.size());
  }
  std::unordered_set<const Tensor::Impl*> seen;
  for (size_t i = 0; i < sources.size(); ++i) {
    const Tensor& from = sources[i];
    const Tensor& to = destinations[i];
    if (from.shape() != to.shape()) {
      fail<ShapeError>(
          "transfer: source {} has shape {}, but its destination {}. Give them one shape.", i,
          to_string(from.shape()), to_string(to.shape()));
    }
    if (from.dtype() != to.dtype()) {
      fail<DTypeError>(
          "transfer: source {} has dtype {}, but its destination {}. Cast it with astype first.", i,
          name_of(from.dtype()), name_of(to.dtype()));
    }
    check_read_keeps_gradient("transfer", from);
    check_has_value("transfer", *value_of(from));
    check_has_value("transfer", *value_of(to));
    if (!seen.insert(to.impl().get()).second) {
      fail<ShapeError>("transfer: destination {}, of shape {}, is listed twice. List it once.", i,
                       to_string(to.shape()));
    }
  }
}

bool may_have_readers(const std::vector<Tensor>& tensors) {
  const auto lock = lock_graph();
  return !std::ranges::all_of(tensors, owns_value);
}

// The pending tensors that are computed from these values.
Values readers_of(const Values& values) {
  Values readers = pending_values();
  std::unordered_set<const Value*> reading;
  for (const ValuePtr& value : values) reading.insert(resolve(value).get());
  {
    const auto lock = lock_graph();
    std::vector<const Value*> uncomputed;
    std::unordered_set<const Value*> seen;
    const auto reach = [&](const ValuePtr& given) {
      const Value* value = resolve(given).get();
      if (value->contents.is_uncomputed() && seen.insert(value).second) uncomputed.push_back(value);
    };
    for (const ValuePtr& reader : readers) reach(reader);
    for (size_t next = 0; next < uncomputed.size();) {
      for (const ValuePtr& operand : uncomputed[next++]->contents.producer->operands)
        reach(operand);
    }
    std::sort(uncomputed.begin(), uncomputed.end(),
              [](const Value* a, const Value* b) { return a->serial < b->serial; });
    for (const Value* value : uncomputed) {
      for (const ValuePtr& operand : value->contents.producer->operands) {
        if (reading.contains(resolve(operand).get())) reading.insert(value);
      }
    }
  }
  std::erase_if(readers, [&](const ValuePtr& value) { return !reading.contains(value.get()); });
  return readers;
}

// Those that await their stage get one for now, in turn.
void spread_over_stages(const Values& values) {
  int64_t turn = 0;
  for (const ValuePtr& given : values) {
    if (!awaits_its_stage(given)) continue;
    const ValuePtr& value = resolve(given);
    settle(value, contents_of(value), Sharding(value->upload_layout.value().layout()), turn++);
  }
}

// Leaves the destinations resident, with no recorded op that still needs their old values. Returns
// their layouts.
std::vector<Sharding> prepare(const std::vector<Tensor>& destinations) {
  spread_over_stages(values_of(destinations));
  make_resident("transfer", values_of(destinations));
  const bool may_be_read = may_have_readers(destinations);
  const Values values = values_of(destinations);
  // A reader that cannot run keeps the old memory.
  launch_pending("transfer", may_be_read ? readers_of(values) : Values());
  std::vector<Sharding> layouts;
  layouts.reserve(values.size());
  for (const Contents& contents : contents_of(values))
    layouts.push_back(settled_layout(*contents.resident));
  return layouts;
}

bool is_on_cpu(const Contents& from, const Sharding& to) {
  return !to.mesh().plugin() && !(from.resident && from.resident->sharding.mesh().plugin());
}

// Whether a transfer is in place may differ between processes, since the same messages serve both
// ways.
TransferEvent start_copy(const Contents& from, const Tensor& destination, const Sharding& layout) {
  const std::optional<Sharding> annotation = destination.annotation();
  if (const ResidentPtr memory = writable_memory(destination, annotation)) {
    overwrite(destination, *memory, from, annotation);
  } else {
    rebind(destination,
           {resident_value(resident_copy(from, layout), mesh_of(destination)), annotation});
  }
  auto event = std::make_shared<TransferEvent::Impl>();
  event->destination = contents_of(value_of(destination)).resident->array;
  event->is_in_cpu_queue = is_on_cpu(from, layout);
  return TransferEvent(std::move(event));
}

}  // namespace

bool TransferEvent::done() const {
  const ArrayPtr array = impl_->destination.lock();
  if (!array || impl_->has_succeeded) return true;
  if (!array->is_done()) return false;
  if (!array->has_failed()) impl_->has_succeeded = true;
  return true;
}

void TransferEvent::wait() const {
  const ArrayPtr array = impl_->destination.lock();
  if (array && !impl_->has_succeeded) array->wait();
  impl_->has_succeeded = true;
}

std::vector<TransferEvent> transfer(const std::vector<Tensor>& sources,
                                    const std::vector<Tensor>& destinations,
                                    const std::vector<TransferEvent>& after) {
  const OpScope scope("transfer");
  check_pairs(sources, destinations);
  const Turn turn;
  compute("transfer", values_of(sources));
  const std::vector<Sharding> layouts = prepare(destinations);

  // Holding these keeps a source that is also a destination from being overwritten.
  const std::vector<Contents> from = contents_of(values_of(sources));
  Hasher details;
  bool is_in_cpu_queue = true;
  for (size_t i = 0; i < from.size(); ++i) {
    details.add(from[i].resident ? from[i].resident->sharding.hash() : 0).add(layouts[i].hash());
    is_in_cpu_queue &= from[i].resident && is_on_cpu(from[i], layouts[i]);
  }
  for (const TransferEvent& event : after) {
    if (!is_in_cpu_queue || !event.impl()->is_in_cpu_queue) event.wait();
  }
  if (is_in_job()) agree_on("transfer", details.hash(), from);

  std::vector<TransferEvent> events;
  events.reserve(from.size());
  for (size_t i = 0; i < from.size(); ++i) {
    events.push_back(start_copy(from[i], destinations[i], layouts[i]));
  }
  return events;
}

}  // namespace shardwise
