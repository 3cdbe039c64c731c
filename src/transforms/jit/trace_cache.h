#pragma once

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "transforms/jit/trace.h"

namespace shardwise {

// The traces of one jitted function, for every front end. A call selects one by the shapes, dtypes,
// annotations and meshes of its tensors, and by a key for whatever else is static in it. Layouts
// that the compiler chose select no trace, but one of that trace's Programs.
//
// It may be used from any thread. It holds no lock while it calls the front end, so threads that
// miss at the same time each make a trace.
class TraceCache {
 public:
  // The oldest trace is then evicted, so that shapes which keep changing cannot fill the memory.
  static constexpr size_t kMaxTraces = 256;

  // An argument that has caused this many new traces is named in a warning.
  static constexpr int kRetracesBeforeWarning = 4;

  // What is static in a call, such as the structure of Python's trees. The key of a call that made
  // a trace is kept with it, so a front end can store there what else it needs at later calls.
  class Key {
   public:
    virtual ~Key() = default;
    virtual uint64_t hash() const = 0;
    virtual bool equals(const Key& other) const = 0;
  };
  using KeyPtr = std::shared_ptr<const Key>;  // null for a front end that has only tensors

  // An argument as the user wrote it, which stands for the next `tensor_count` tensors of the call.
  struct Argument {
    std::string name;
    size_t tensor_count = 1;
    int64_t static_hash = 0;  // of its part of the key
  };

  struct Traced {
    std::shared_ptr<const Trace> trace;
    std::vector<Argument> arguments;
  };
  using MakeTrace = std::function<Traced()>;

  struct Entry {
    uint64_t hash = 0;  // of the key
    Digest signature;   // of the tensors
    KeyPtr key;
    std::shared_ptr<const Trace> trace;
  };
  using Entries = std::vector<Entry>;

  // `name` is the function's, for messages. `warn` shows the user a warning, and may throw.
  TraceCache(std::string name, JitContext context, std::function<void(const std::string&)> warn);

  // What `make_trace` must construct its Trace with.
  const std::shared_ptr<JitContext>& context() const { return context_; }

  // The entry for a call, which `make_trace` supplies if there is none. It has no trace if the
  // function must be called as a plain one, to become part of an enclosing jit or grad.
  Entry for_call(const std::vector<Tensor>& tensors, KeyPtr key, const MakeTrace& make_trace);

  // The same for compiling ahead of a call, where having no trace is a StateError.
  Entry for_compile(const std::vector<Tensor>& tensors, KeyPtr key, const MakeTrace& make_trace);

  // The entry for such tensors that `has_key` accepts. It also has no trace if none has been made.
  Entry find(const std::vector<Tensor>& tensors,
             const std::function<bool(const Entry&)>& has_key) const;

  // A snapshot, oldest first. A garbage collector finds the keys in it.
  std::shared_ptr<const Entries> entries() const;

 private:
  // What an argument was when the function was last traced.
  struct History {
    int64_t static_hash = 0;
    Digest signature;
    int retraces = 0;
  };

  void count_retraces(const std::vector<Argument>& arguments, const std::vector<Tensor>& tensors);
  void insert(const Entry& entry);

  const std::string name_;
  const std::shared_ptr<JitContext> context_;
  const std::function<void(const std::string&)> warn_;

  mutable std::mutex mutex_;                // guards the members below
  std::shared_ptr<const Entries> entries_;  // replaced and never changed, so it is read unlocked
  std::map<std::string, History> history_;  // by the argument's name
};

}  // namespace shardwise
