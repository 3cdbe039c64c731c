#include "importers/stablehlo/translator.h"

#include <charconv>
#include <utility>

#include "importers/stablehlo/literals.h"
#include "ir/ops/checks.h"
#include "lazy/handle.h"
#include "lazy/scopes.h"

namespace shardwise::stablehlo {
namespace {

constexpr std::string_view kWayOut = "docs/reference/stablehlo.md lists what is.";

std::string rule_name(const Module& module, const Operation& op) {
  const auto target = op.attributes.find("call_target_name");
  if (target == op.attributes.end()) return std::string(op.name);
  return fmt::format("{} @{}", op.name, module.read(target->second).quoted());
}

void check_match(const Tensors& values, const std::vector<TensorType>& types,
                 const std::optional<Shape>& lanes) {
  if (values.size() != types.size()) {
    fail<ShapeError>("{} values stand where {} are declared.", values.size(), types.size());
  }
  for (size_t i = 0; i < values.size(); ++i) {
    const TensorType type{values[i].dtype(), values[i].shape()};
    const bool is_spread = types[i].shape.empty() && lanes == type.shape;
    if (type.dtype == types[i].dtype && (type.shape == types[i].shape || is_spread)) continue;
    fail<ShapeError>("{} stands where {} is declared.", to_string(type), to_string(types[i]));
  }
}

std::optional<long double> known(const lazy::ValuePtr& value, int depth) {
  const lazy::NodePtr node = lazy::contents_of(value).producer;
  if (!node || depth == 0) return std::nullopt;
  const DType dtype = value->type->dtype;
  if (node->op == &ops::constant) {
    const int64_t bits = node->attrs.integer("bits");
    if (dtype == DType::Int64) return bits;
    return dtype == DType::UInt64 ? static_cast<long double>(static_cast<uint64_t>(bits))
                                  : element_value(dtype, bits);
  }
  if (node->op->has(ir::kView) || node->op->has(ir::kMarker)) {
    return known(node->operands[0], depth - 1);
  }
  const bool is_sum = node->op == &ops::add || node->op == &ops::subtract;
  if (!is_integer(dtype) || (!is_sum && node->op != &ops::convert)) return std::nullopt;
  const std::optional<long double> a = known(node->operands[0], depth - 1);
  const std::optional<long double> b = is_sum ? known(node->operands[1], depth - 1) : 0;
  if (!a || !b || !is_integer(node->operands[0]->type->dtype)) return std::nullopt;
  const long double result = node->op == &ops::add ? *a + *b : *a - *b;
  if (result < iinfo(dtype).min || result > iinfo(dtype).max) return std::nullopt;
  return result;
}

}  // namespace

const Rules& rules() {
  static const Rules all = [] {
    Rules table;
    for (const auto add :
         {add_elementwise_rules, add_shape_rules, add_indexing_rules, add_reduction_rules,
          add_sorting_rules, add_window_rules, add_linear_algebra_rules, add_control_rules,
          add_sharding_rules, add_random_rules}) {
      add(table);
    }
    return table;
  }();
  return all;
}

void need(bool condition, std::string_view what) {
  if (!condition) fail<ShapeError>("it needs {}.", what);
}

std::optional<long double> known_value(const Tensor& x) {
  constexpr int kMaxDepth = 8;
  return known(lazy::value_of(x), kMaxDepth);
}

Source Translator::source() const {
  const std::string_view file = position_.file.empty() ? module.text->name() : position_.file;
  return {file.empty() ? "<stablehlo>" : file, static_cast<int>(position_.line)};
}

void Translator::check_types(const Operation& op) const {
  if (op.foreign_type.empty()) return;
  const bool is_dynamic = op.foreign_type.find('?') != std::string_view::npos;
  reject(fmt::format("{} on {} is not supported. {}", excerpt(op.name), excerpt(op.foreign_type),
                     is_dynamic ? "Export it for fixed shapes." : kWayOut));
}

Tensors Translator::call(const Operation& function, const Tensors& arguments) {
  if (depth_ == 0) position_ = module.position_of(function);
  check_types(function);
  need(function.name == "func.func" && function.regions.size() == 1, "a function with a body");
  Frame frame(function.regions[0].end);
  const Block& body = function.regions[0];
  if (lanes) return run(body, arguments, frame);
  const lazy::SourceScope scope(source());
  const Tensors results = run(body, meshes.annotated(function, "arg_attrs", arguments), frame);
  return meshes.annotated(function, "res_attrs", results);
}

Tensors Translator::run(const Block& block, const Tensors& arguments, Frame& frame) {
  check_match(arguments, block.types, lanes);
  const auto keep = [&](const Slots& slots, const Tensors& values) {
    for (size_t i = 0; i < slots.size(); ++i) frame[slots[i]] = values[i];
  };
  keep(block.arguments, arguments);
  ++depth_;
  const Position outer = position_;
  const Block* outer_block = block_;
  for (const Operation& op : block.operations) {
    position_ = module.position_of(op, outer);
    block_ = &block;
    keep(op.results, translate(op, frame));
  }
  position_ = outer;
  block_ = outer_block;
  --depth_;
  Tensors results;
  for (Slot slot : block.results) {
    const Tensor& result = frame[slot].value();
    results.push_back(lanes ? prim::broadcast(result, *lanes) : result);
  }
  return results;
}

// Slots are numbered in the order of the text, so this is a binary search. It steps back over ops
// that have no result.
const Operation* Translator::producer_of(Slot slot) const {
  const Operation* low = block_->operations.data();
  const Operation* high = low + block_->operations.size();
  while (low < high) {
    const Operation* middle = low + (high - low) / 2;
    const Operation* op = middle;
    while (op > low && op->results.empty()) --op;
    if (contains(op->results, slot)) return op;
    if (op->results.empty() || op->results.back() < slot) {
      low = middle + 1;
    } else {
      high = op;
    }
  }
  return nullptr;
}

Tensors Translator::translate(const Operation& op, Frame& frame) {
  if (depth_ > kMaxCallDepth) {
    reject(fmt::format("calls and regions nest deeper than the limit of {}.", kMaxCallDepth));
  }
  if (++op_count_ > kMaxOps) {
    reject(fmt::format("the program has more than the limit of {} ops. Use loops.", kMaxOps));
  }
  const std::string name = rule_name(module, op);
  const auto rule = rules().find(name);
  if (rule == rules().end()) reject(fmt::format("{} is not supported. {}", excerpt(name), kWayOut));
  // A call is not checked, so that the error names the op inside it that makes the bad type.
  if (op.name != "func.call") check_types(op);

  const lazy::SourceScope scope(source());
  try {
    OpContext ctx(*this, op, frame, {});
    for (Slot slot : op.operands) ctx.operands.push_back(frame[slot].value());
    if (lanes) {
      const auto is_scalar = [](const TensorType& type) { return type.shape.empty(); };
      if (!rule->second.is_pointwise || !std::all_of(op.types.begin(), op.types.end(), is_scalar)) {
        ctx.refuse("inside a region that combines or compares elements");
      }
      for (Tensor& operand : ctx.operands) operand = prim::broadcast(operand, *lanes);
    }
    Tensors results = rule->second.translate(ctx);
    check_match(results, op.types, lanes);
    return lanes ? results : meshes.annotated(op, std::move(results));
  } catch (const ShapeError& error) {
    reject(fmt::format("{} is not valid: {}", name, error.what()));
  } catch (const DTypeError& error) {
    reject(fmt::format("{} is not valid: {}", name, error.what()));
  }
}

std::string_view Fields::text(std::string_view name) const {
  const auto found = entries_.find(name);
  if (found == entries_.end()) fail<ShapeError>("it needs the attribute {}.", name);
  return found->second;
}

int64_t Fields::integer(std::string_view name, std::optional<int64_t> otherwise) const {
  return otherwise && !has(name) ? *otherwise : read(name).integer();
}

double Fields::real(std::string_view name) const {
  const std::string_view digits = text(name);
  double value = 0;
  if (std::from_chars(digits.data(), digits.data() + digits.size(), value).ec != std::errc()) {
    read(name).reject_instead_of("a number");
  }
  return value;
}

std::string_view Fields::choice(std::string_view name) const {
  Cursor in = read(name);
  in.expect("#stablehlo<");
  in.word();
  return in.word();
}

Fields Fields::fields(std::string_view name) const {
  Cursor in = read(name);
  if (in.accept("{")) return {module_, parse_entries(in, "}")};
  in.expect("#");
  in.word();
  in.expect("<");
  return {module_, parse_entries(in, ">")};
}

Ints Fields::integers(std::string_view name) const {
  return has(name) ? read_integers(module_, text(name)) : Ints();
}

Ints Fields::integers(std::string_view name, size_t count, std::optional<int64_t> otherwise) const {
  Ints values = otherwise && !has(name) ? Ints(count, *otherwise) : integers(name);
  const auto is_sane = [](int64_t value) { return value > -kMaxElements && value < kMaxElements; };
  if (values.size() != count || !std::all_of(values.begin(), values.end(), is_sane)) {
    fail<ShapeError>("it needs {} lengths in {}.", count, name);
  }
  return values;
}

Ints Fields::dims(std::string_view name, int64_t rank) const {
  Ints values = integers(name);
  if (!ops::are_dims(values, rank)) {
    fail<ShapeError>("it needs distinct dimensions below {} in {}.", rank, name);
  }
  return values;
}

int64_t Fields::dim(std::string_view name, int64_t rank) const {
  const int64_t value = integer(name);
  if (value < 0 || value >= rank) fail<ShapeError>("it needs a {} below {}.", name, rank);
  return value;
}

const Tensor& OpContext::x(size_t index) const {
  need(index < operands.size(), "more operands");
  return operands[index];
}

Tensors OpContext::some(size_t first, size_t count) const {
  Tensors part;
  for (size_t i = 0; i < count; ++i) part.push_back(x(first + i));
  return part;
}

const TensorType& OpContext::type(size_t result) const {
  need(result < op.types.size(), "more results");
  return op.types[result];
}

const Block& OpContext::region(size_t index) const {
  need(index < op.regions.size(), "more regions");
  return op.regions[index];
}

const Operation& OpContext::symbol(std::string_view attribute) const {
  Cursor in = read(attribute);
  in.accept("[");  // a list of one
  in.expect("@");
  const auto found = translator.module.symbols.find(in.name());
  need(found != translator.module.symbols.end(), "a function of this module");
  return found->second;
}

Tensors OpContext::run(const Block& block, const Tensors& arguments) const {
  return translator.run(block, arguments, frame);
}

Tensors OpContext::map(const Block& block, const Tensors& arguments) const {
  need(!arguments.empty(), "operands");
  const std::optional<Shape> outer = std::exchange(translator.lanes, arguments[0].shape());
  Tensors results = run(block, arguments);
  translator.lanes = outer;
  return results;
}

void OpContext::refuse(std::string_view what) const {
  translator.reject(
      fmt::format("{} {} is not supported. {}", rule_name(translator.module, op), what, kWayOut));
}

}  // namespace shardwise::stablehlo
