#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/dtype.h"
#include "base/error.h"
#include "base/lists.h"
#include "importers/stablehlo/meshes.h"
#include "importers/stablehlo/module.h"
#include "shardwise/ops.h"
#include "tensor/ops/primitives.h"
#include "tensor/record.h"

// Turns the ops of a module into ops on lazy tensors.
namespace shardwise::stablehlo {

namespace ops = ir::ops;
using Tensors = std::vector<Tensor>;

constexpr int kMaxCallDepth = 128;      // counts calls and MLIR regions together
constexpr int64_t kMaxOps = 2'000'000;  // once all calls are inlined

// The values of one call of a function, by slot.
using Frame = std::vector<std::optional<Tensor>>;

class Translator {
 public:
  Translator(const Module& module, Meshes& meshes) : module(module), meshes(meshes) {}

  Tensors call(const Operation& function, const Tensors& arguments);
  Tensors run(const Block& block, const Tensors& arguments, Frame& frame);

  // The op that gave a value, if it is one of the running block.
  const Operation* producer_of(Slot slot) const;

  const Module& module;
  Meshes& meshes;

  // While this is set, a block of scalars runs elementwise on tensors of this shape.
  std::optional<Shape> lanes;

  // Throws the FormatError for the op that is being translated.
  [[noreturn]] void reject(std::string_view message) const {
    module.text->reject(position_, message);
  }

 private:
  Tensors translate(const Operation& op, Frame& frame);
  void check_types(const Operation& op) const;
  Source source() const;

  Position position_;
  const Block* block_ = nullptr;
  int depth_ = 0;
  int64_t op_count_ = 0;
};

// Named values: the attributes of an op, or the fields of one of them.
class Fields {
 public:
  Fields(const Module& module, Dictionary entries)
      : module_(module), entries_(std::move(entries)) {}

  bool has(std::string_view name) const { return entries_.contains(name); }
  std::string_view text(std::string_view name) const;
  Cursor read(std::string_view name) const { return module_.read(text(name)); }

  int64_t integer(std::string_view name, std::optional<int64_t> otherwise = {}) const;
  double real(std::string_view name) const;
  bool flag(std::string_view name) const { return has(name) && text(name) != "false"; }
  std::string_view choice(std::string_view name) const;  // LT, of #stablehlo<direction LT>
  Fields fields(std::string_view name) const;            // of #stablehlo.dot<a = [0], b = [1]>

  // The list is empty if the attribute is left out.
  Ints integers(std::string_view name) const;

  // `count` integers, or that many times `otherwise` if it is left out.
  Ints integers(std::string_view name, size_t count, std::optional<int64_t> otherwise = {}) const;

  // Distinct dimensions, or one, of a tensor of that rank.
  Ints dims(std::string_view name, int64_t rank) const;
  int64_t dim(std::string_view name, int64_t rank) const;

 private:
  const Module& module_;
  Dictionary entries_;
};

// One op, as its rule sees it. A rule says what is wrong with a ShapeError or a DTypeError, as the
// ops that it records do; the translator adds the op's name and place.
class OpContext : public Fields {
 public:
  OpContext(Translator& translator, const Operation& op, Frame& frame, Tensors operands)
      : Fields(translator.module, op.attributes),
        translator(translator),
        op(op),
        frame(frame),
        operands(std::move(operands)) {}

  const Tensor& x(size_t index = 0) const;
  Tensors some(size_t first, size_t count) const;
  const TensorType& type(size_t result = 0) const;
  const Block& region(size_t index = 0) const;
  const Operation& symbol(std::string_view attribute) const;

  Tensors run(const Block& block, const Tensors& arguments) const;

  // Runs a block of scalars on each element of these tensors, which have one shape.
  Tensors map(const Block& block, const Tensors& arguments) const;

  // Throws the FormatError for an op that is valid, but has no translation.
  [[noreturn]] void refuse(std::string_view what) const;

  Translator& translator;
  const Operation& op;
  Frame& frame;
  Tensors operands;
};

struct Rule {
  std::function<Tensors(const OpContext&)> translate;
  bool is_pointwise = false;  // such an op may stand in a block that runs elementwise
};

// A rule's key is the name of its op, or has the form "stablehlo.custom_call @Target".
using Rules = std::map<std::string, Rule, std::less<>>;
const Rules& rules();

void add_elementwise_rules(Rules& rules);
void add_shape_rules(Rules& rules);
void add_indexing_rules(Rules& rules);
void add_reduction_rules(Rules& rules);
void add_sorting_rules(Rules& rules);
void add_window_rules(Rules& rules);
void add_linear_algebra_rules(Rules& rules);
void add_control_rules(Rules& rules);
void add_sharding_rules(Rules& rules);
void add_random_rules(Rules& rules);

// Unless `condition` holds, throws a ShapeError that says that the op needs `what`.
void need(bool condition, std::string_view what);

// The number that fills `x`, if it follows from constants alone.
std::optional<long double> known_value(const Tensor& x);

}  // namespace shardwise::stablehlo
