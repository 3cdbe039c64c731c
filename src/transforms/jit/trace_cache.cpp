#include "transforms/jit/trace_cache.h"

#include <span>
#include <utility>

#include "base/error.h"

namespace shardwise {
namespace {

// All that a function can see of these tensors while it is traced.
Digest signature_of(std::span<const Tensor> tensors) {
  Hasher hasher;
  const auto lock = lazy::lock_graph();
  for (const Tensor& tensor : tensors) {
    const lazy::Binding& binding = tensor.impl()->binding;
    const std::optional<Mesh>& mesh = binding.value->lineage.mesh;
    hasher.add(static_cast<uint64_t>(tensor.dtype())).add(tensor.shape());
    hasher.add(binding.annotation ? binding.annotation->hash() : 0).add(mesh ? mesh->hash() : 0);
  }
  return hasher.digest();
}

constexpr const char* kStaticChanges =
    "Ints, bools, strings and the state of objects are static, as is the structure of a tree. Pass "
    "a number that varies as a float, a NumPy scalar or a tensor.";
constexpr const char* kTensorChanges =
    "Shapes, dtypes and shardings are static. Pad it to one of a few shapes, and mark it alike at "
    "every call.";

}  // namespace

TraceCache::TraceCache(std::string name, JitContext context,
                       std::function<void(const std::string&)> warn)
    : name_(std::move(name)),
      context_(std::make_shared<JitContext>(std::move(context))),
      warn_(std::move(warn)),
      entries_(std::make_shared<const Entries>()) {}

TraceCache::Entry TraceCache::find(const std::vector<Tensor>& tensors,
                                   const std::function<bool(const Entry&)>& has_key) const {
  if (must_inline(tensors)) return {};
  const Digest signature = signature_of(tensors);
  const std::shared_ptr<const Entries> known = entries();
  for (const Entry& entry : *known) {
    if (entry.signature == signature && has_key(entry)) return entry;
  }
  return {};
}

TraceCache::Entry TraceCache::for_call(const std::vector<Tensor>& tensors, KeyPtr key,
                                       const MakeTrace& make_trace) {
  if (must_inline(tensors)) return {};  // before the key is hashed, which may run the user's code
  const uint64_t hash = key ? key->hash() : 0;
  const auto has_key = [&](const Entry& entry) {
    return entry.hash == hash && (!key || key->equals(*entry.key));
  };
  if (Entry known = find(tensors, has_key); known.trace) return known;
  const Digest signature = signature_of(tensors);
  Traced traced = make_trace();
  if (traced.trace->is_taped()) return {};
  count_retraces(traced.arguments, tensors);
  if (const std::optional<std::string>& warning = traced.trace->warning()) warn_(*warning);
  Entry entry{hash, signature, std::move(key), std::move(traced.trace)};
  insert(entry);
  return entry;
}

TraceCache::Entry TraceCache::for_compile(const std::vector<Tensor>& tensors, KeyPtr key,
                                          const MakeTrace& make_trace) {
  check_not_inlined("compile", tensors);
  Entry entry = for_call(tensors, std::move(key), make_trace);
  if (entry.trace) return entry;
  fail<StateError>(
      "compile: {} uses a tensor that grad is differentiating. Call the jitted function itself, or "
      "do this outside.",
      name_);
}

std::shared_ptr<const TraceCache::Entries> TraceCache::entries() const {
  const std::lock_guard lock(mutex_);
  return entries_;
}

void TraceCache::count_retraces(const std::vector<Argument>& arguments,
                                const std::vector<Tensor>& tensors) {
  std::span<const Tensor> rest = tensors;
  for (const Argument& argument : arguments) {
    ensure(argument.tensor_count <= rest.size(), "an argument of jit has too few tensors");
    const History now{argument.static_hash, signature_of(rest.first(argument.tensor_count))};
    rest = rest.subspan(argument.tensor_count);

    std::unique_lock lock(mutex_);
    History& last = history_.try_emplace(argument.name, now).first->second;
    const bool has_other_key = last.static_hash != now.static_hash;
    if (!has_other_key && last.signature == now.signature) continue;
    last = {now.static_hash, now.signature, last.retraces + 1};
    if (last.retraces != kRetracesBeforeWarning) continue;
    lock.unlock();
    warn_(fmt::format("jit: {} is traced again and again, because argument `{}` keeps changing. {}",
                      name_, argument.name, has_other_key ? kStaticChanges : kTensorChanges));
  }
}

void TraceCache::insert(const Entry& entry) {
  std::shared_ptr<const Entries> old;  // outlives the lock, since freeing a key may run any code
  const std::lock_guard lock(mutex_);
  const int evicted = entries_->size() == kMaxTraces ? 1 : 0;
  auto kept = std::make_shared<Entries>(entries_->begin() + evicted, entries_->end());
  kept->push_back(entry);
  old = std::exchange(entries_, std::move(kept));
}

}  // namespace shardwise
