#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "ir/graph.h"
#include "mesh/exchange.h"
#include "mesh/layout.h"
#include "program/platform.h"

namespace shardwise {

struct Program;

// One step, which every device takes on its own boxes. Operands may have any strides (zero and
// negative too); results are dense and row-major. Views, parameters and constants take no step.
struct Instruction {
  enum class Kind : uint8_t {
    // One node that has a kernel of its own. If its op is kInPlace or kOverwrites, result 0 may be
    // the very memory of operand 0, which is then dense. No other result overlaps an operand.
    Kernel,
    // Elementwise nodes over one box, in order, the last of which may be a `reduce` of that box.
    // Values that are not among `results` never reach memory. A result that is not reduced may be
    // the very memory of a dense operand with elements of the same size.
    Fused,
    // The two halves of an `exchange` node; both list its operand and result. From the start, other
    // devices may read the operand. The wait ends when the result is whole and nobody reads this
    // device's operand or result any more.
    //
    // A `ragged_exchange` has the same halves, and its `rows` are dense. Only its start reads its
    // base, whose very memory the result may be. exchange_of gives the all-to-all that plans count.
    ExchangeStart,
    ExchangeWait,
    // A `repeat` node: runs `body` as many times as the node says. Operands are dense, and are the
    // body's inputs. Result i is the very memory of operand i, as the body's output i is that of
    // its input i. The body's arena lies within this one, at the temporary `body_arena`.
    Repeat,
  };

  Kind kind = Kind::Kernel;
  std::vector<ir::NodeId> nodes;
  ir::Values operands;  // a Kernel's are its node's; a Fused's are distinct
  ir::Values results;

  std::shared_ptr<const Program> body;
  int64_t body_arena = 0;  // or, for a Kernel, the temporary that is its scratch

  // Whether it computes a value again to save memory, so that a backend must not merge it with the
  // instruction that did so first.
  bool is_recomputation = false;
};

// An iota of at least this many elements is not stored, but computed in each fusion that reads it.
constexpr int64_t kLongIota = 1 << 16;

// Where a value that is not a view lives.
struct Storage {
  enum class Kind : uint8_t {
    None,       // a view, a value that stays inside a fusion, or an iota that fusions compute
    Input,      // the device's shard of input `index`
    Output,     // the device's shard of output `index`
    Packed,     // at byte `index` of the packed inputs, which all devices read
    Constant,   // at byte `index` of Program::constants, which all devices read
    Temporary,  // in the device's arena, at DeviceClass::offsets[index]
  };

  Kind kind = Kind::None;
  int64_t index = 0;
};

// A stretch of the arena, and the first and last instructions that use it.
struct Temporary {
  int begin = 0;
  int end = 0;
  // These values overwrite each other in this order. A body's arena and a kernel's scratch have
  // none.
  ir::Values values;
  int64_t scratch_bytes = 0;
};

// Devices whose boxes all have the same extents, and which therefore share one memory plan.
struct DeviceClass {
  int position = 0;              // of one of them
  std::vector<int64_t> offsets;  // by temporary
  std::vector<int64_t> lengths;
  int64_t arena_bytes = 0;
};

// A compiled graph for one ordered list of devices. It is plain data.
struct Program {
  struct Port {
    TensorType type;
    Layout layout;  // tiles the tensor in order; exactly the one asked for, if one was
    std::optional<int64_t> packed_offset;  // for an input that travels with the packed ones

    // For an output: the input, of the same type and boxes, whose memory the backend gives it.
    std::optional<int> donor;
  };

  Mesh mesh;        // the devices; values may lie on other meshes over the same devices
  ir::Graph graph;  // partitioned
  std::vector<Port> inputs;
  std::vector<Port> outputs;  // no two share memory
  int64_t packed_bytes = 0;
  Platform platform;  // the one that it was compiled for

  std::vector<Instruction> instructions;
  std::vector<Storage> storage;  // by value
  std::vector<std::byte> constants;
  std::vector<Temporary> temporaries;
  std::vector<DeviceClass> classes;
  std::vector<int> class_of;  // by position in the mesh

  double recomputed_flops = 0;  // what meeting the memory limit has added, loops included
  int64_t microbatches = 1;
};

// The bytes that a device of that class holds while the Program runs: inputs that are not packed,
// outputs that have no donor, and the arena. The second overload gives the most of any device.
int64_t peak_bytes(const Program& program, const DeviceClass& devices);
int64_t peak_bytes(const Program& program);

// One device's share of a value.
struct LocalView {
  DType dtype = DType::Float32;
  Shape shape;   // of the whole tensor
  Box box;       // what the device holds of it; may be empty
  Ints strides;  // in elements

  // The first element of the box is `offset` bytes into a block: the shard of input or output
  // `index`, the packed inputs, the constants, or the arena.
  Storage::Kind block = Storage::Kind::None;
  int64_t index = 0;
  int64_t offset = 0;
};

// Where the device at `position` finds an operand or result of an instruction, through any views.
LocalView locate(const Program& program, ir::ValueId value, int position);

// What an `exchange` node does.
Exchange exchange_of(const ir::Graph& graph, const ir::Node& node);

// A node that met a bad index, or the `parameter` node of an input that had already failed.
struct Fault {
  ir::NodeId node = 0;
  std::string message;
};

// For each output, the message of a fault that it depends on, if there is one.
std::vector<std::optional<std::string>> spread_faults(const Program& program,
                                                      const std::vector<Fault>& faults);

// The instructions, with their memory on the first device, for reading.
std::string to_string(const Program& program);

}  // namespace shardwise
