#include <deque>
#include <unordered_map>

#include "tensor/trace.h"

namespace shardwise {

// Under the graph's lock. The oldest traces make room, so changing shapes cannot fill the memory.
struct Jitted::State {
  static constexpr size_t kMaxTraces = 256;

  TensorFunction f;
  std::unordered_map<Digest, std::shared_ptr<const Trace>, DigestHash> traces;
  std::deque<Digest> by_age;

  std::shared_ptr<const Trace> find(const Digest& signature) const {
    const auto lock = lazy::lock_graph();
    const auto found = traces.find(signature);
    return found != traces.end() ? found->second : nullptr;
  }

  void insert(const Digest& signature, const std::shared_ptr<const Trace>& trace) {
    std::shared_ptr<const Trace> evicted;  // freed after the lock
    const auto lock = lazy::lock_graph();
    if (!traces.emplace(signature, trace).second) return;
    by_age.push_back(signature);
    if (by_age.size() <= kMaxTraces) return;
    evicted = std::move(traces.extract(by_age.front()).mapped());
    by_age.pop_front();
  }
};

Jitted::Jitted(TensorFunction f) : state_(std::make_shared<State>()) { state_->f = std::move(f); }

std::vector<Tensor> Jitted::operator()(const std::vector<Tensor>& arguments) const {
  if (must_inline(arguments)) {
    std::vector<Tensor> clones;
    clones.reserve(arguments.size());
    for (const Tensor& argument : arguments) clones.push_back(argument.clone());
    return state_->f(clones);
  }
  const Digest signature = signature_of(arguments);
  std::shared_ptr<const Trace> trace = state_->find(signature);
  if (!trace) {
    trace = std::make_shared<const Trace>(state_->f, arguments);
    state_->insert(signature, trace);
  }
  return trace->run(arguments);
}

Jitted jit(TensorFunction f) { return Jitted(std::move(f)); }

}  // namespace shardwise
