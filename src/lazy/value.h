#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <vector>

#include "ir/op.h"
#include "runtime/backend.h"
#include "runtime/host_source.h"

// The lazy graph. A value keeps alive the node that will compute it, and a node its operands, so
// what nothing refers to is never computed, and a value's use count says who still needs it.
namespace shardwise::lazy {

struct Node;
struct Value;
using NodePtr = std::shared_ptr<Node>;
using ValuePtr = std::shared_ptr<Value>;
using Values = std::vector<ValuePtr>;

// Guards all that can change in graphs, tensors and the program cache. It is never held while
// compiling, waiting or calling a backend or a front end, and is safe across fork.
[[nodiscard]] std::unique_lock<std::mutex> lock_graph();

// Unannotated host values up to this size stay on the host, and travel with each launch.
constexpr int64_t kMaxTinyBytes = 256;

// Numbers nodes, values and transform runs as they are made. Operands are older than their users.
uint64_t next_serial();

// One run of a function under jit or grad, or as the body of a node.
struct TransformRun {
  const uint64_t serial = next_serial();
  std::atomic<bool> is_open = true;
  Values taped;                   // computed while it was open, and still holding their producers
  const char* body_of = nullptr;  // such as "scan"

  const char* tracer_name() const { return body_of != nullptr ? body_of : "jit"; }
};

// What a value inherits from its operands.
struct Lineage {
  std::optional<Mesh> mesh;             // that an annotation upstream binds it to; never a stage
  std::shared_ptr<TransformRun> trace;  // the innermost jit or body on whose arguments it depends
  std::shared_ptr<TransformRun> tape;   // the outermost grad on whose arguments it depends
  bool is_tiny = true;                  // nothing on the way to it exceeds kMaxTinyBytes
  bool is_placeholder = false;          // it is one, or depends on one

  bool is_taped() const { return tape && tape->is_open; }
  bool is_transformed() const { return trace || is_taped(); }
};

// A value's device memory. Values that share an array share this object, but queued work holds only
// the array. So the references to this object say who can still read the memory.
struct Resident {
  ArrayPtr array;
  Sharding sharding;
  uint64_t content_id = 0;  // in a job: equal in all processes, if they hold the same value

  // It lies on a stage of a pipeline, but was not put there by a model or by the user. The first
  // model that reads it moves it, or else clears this, under the lock.
  mutable bool is_provisional = false;
};
using ResidentPtr = std::shared_ptr<const Resident>;

// Where a value is: it is *pending* if it has a producer, *virtual* if its elements are still in a
// host array or a file, and *resident* if they are on devices. A tracer, an alias and a donated
// value are none of these. A value that was computed under an open grad keeps its producer too. A
// placeholder has what the real value would have, with no elements in it.
struct Contents {
  NodePtr producer;
  std::shared_ptr<const HostSource> source;
  ResidentPtr resident;

  bool is_uncomputed() const { return producer && !resident; }
};

struct Value {
  Value(std::shared_ptr<const TensorType> type, Lineage lineage);
  ~Value();
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;

  // Set before the value is shared.
  std::shared_ptr<const TensorType> type;
  Lineage lineage;
  uint64_t serial = next_serial();
  uint64_t cross_process_id = 0;
  std::optional<Sharding> upload_layout;  // where the source must go
  ValuePtr original;                      // for an alias: the same value under another identity
  bool is_donated = false;                // it is what a donor's handle is left with

  std::atomic<int> handles = 0;  // tensors that have this value, or an alias of it

  // Under the lock.
  Contents contents;
  bool was_refused = false;   // its launch failed, so only reading it tries again
  bool is_launching = false;  // a thread is launching it, and may overwrite what it is made from
  bool was_operand = false;   // its memory has counted towards a flush by bytes
  bool is_in_use = false;     // a call under a memory limit has read or made it
};

struct Node {
  const ir::Op* op = nullptr;
  ir::Attrs attrs;
  Values operands;
  std::shared_ptr<const ir::Types> types;
  Source source;
  uint64_t serial = next_serial();
  uint64_t cross_process_id = 0;
  std::vector<std::weak_ptr<Value>> results;  // under the lock
};

// Records a node and returns its results. Errors start with `name`.
Values add_node(std::string_view name, const ir::Op& op, Values operands, ir::Attrs attrs,
                ir::Types types, Source source);
Values add_node(std::string_view name, const ir::Op& op, Values operands, ir::Attrs attrs,
                std::shared_ptr<const ir::Types> types, Source source);

// Result `index` of `node`, made again if it had been dropped. Needs the lock.
ValuePtr result_of(const NodePtr& node, int index);

// A value on the virtual device. An upload layout binds it to that layout's mesh.
ValuePtr virtual_value(std::shared_ptr<const HostSource> source,
                       std::optional<Sharding> upload_layout = std::nullopt);
ValuePtr resident_value(ResidentPtr resident, std::optional<Mesh> mesh);

// Stands for `argument` while `trace` is recorded.
ValuePtr tracer_for(const Value& argument, std::shared_ptr<TransformRun> trace);

// `argument` under an identity of its own, by which `tape` differentiates.
ValuePtr alias_for(ValuePtr argument, std::shared_ptr<TransformRun> tape);

// The value that the tensors of `donor` are left with once its memory is given away.
ValuePtr donated_value(const Value& donor);

// The value that an alias stands for. Any other value is returned as it is.
const ValuePtr& resolve(const ValuePtr& value);

Contents contents_of(const ValuePtr& value);
std::vector<Contents> contents_of(const Values& values);

// StateError if `value` belongs to a trace that has ended, or was donated.
void check_not_escaped(std::string_view name, const Value& value);

// Sets `mesh` to the mesh of a value that depends on both. ShardingError if their devices differ.
// A stage counts as its whole pipeline.
void join_meshes(std::string_view name, std::optional<Mesh>& mesh,
                 const std::optional<Mesh>& other);

}  // namespace shardwise::lazy
