#include "importers/stablehlo/module.h"

#include <array>
#include <unordered_map>
#include <utility>

#include "base/error.h"

namespace shardwise::stablehlo {
namespace {

// MLIR's names for the dtypes, in the order of DType.
constexpr std::array<std::string_view, 13> kElementNames = {
    "i1", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64", "f16", "bf16", "f32", "f64"};

// Any type, as the tensors that it holds.
struct Type {
  std::vector<TensorType> leaves;
  std::vector<size_t> element_ends;  // of a tuple, in `leaves`
  std::string_view foreign;
};

Type parse_type(Cursor& cursor) {
  Type type;
  if (cursor.accept("tuple<")) {
    cursor.until(">", [&] {
      const Type element = parse_type(cursor);
      type.leaves.insert(type.leaves.end(), element.leaves.begin(), element.leaves.end());
      type.element_ends.push_back(type.leaves.size());
      if (type.foreign.empty()) type.foreign = element.foreign;
    });
    return type;
  }
  const char* begin = cursor.place();
  cursor.accept("!");
  const std::string_view word = cursor.word();
  if (word == "stablehlo.token") return type;
  const char* end = word.data() + word.size();
  if (cursor.accept("<")) {
    do {
      cursor.value();
    } while (cursor.accept(","));
    end = cursor.place() + 1;
    cursor.expect(">");
  }
  const std::string_view text(begin, end - begin);
  const std::optional<TensorType> tensor = parse_tensor_type(cursor.over(text));
  type.leaves = {tensor.value_or(TensorType())};
  if (!tensor) type.foreign = text;
  return type;
}

std::vector<Type> parse_types(Cursor& cursor) {
  if (!cursor.accept("(")) return {parse_type(cursor)};
  std::vector<Type> types;
  cursor.until(")", [&] { types.push_back(parse_type(cursor)); });
  return types;
}

class Parser {
 public:
  explicit Parser(Module& module) : module_(module), in_(module.read(module.text->contents())) {}

  void run() {
    Block top;
    scopes_.emplace_back();
    while (!in_.is_done()) {
      if (in_.accept("{-#")) {
        parse_resources();
      } else if (in_.peek() == '#') {
        const std::string_view name = sigil_name("#");
        in_.expect("=");
        aliases_[name] = in_.value(true);
      } else {
        parse_operation(top);
      }
    }
    collect(top);
    if (module_.symbols.empty()) in_.reject_instead_of("a module with a function");
  }

 private:
  // What each name stands for: one list of slots per result.
  using Scope = std::unordered_map<std::string_view, std::vector<Slots>>;

  std::string_view sigil_name(std::string_view sigil) {
    const char* begin = in_.place();
    in_.expect(sigil);
    const std::string_view word = in_.word();
    return {begin, static_cast<size_t>(word.data() + word.size() - begin)};
  }

  void parse_resources() {
    in_.until("#-}", [&] {
      in_.name();
      in_.expect(":");
      if (in_.peek() == '"') {
        in_.quoted();
        return;
      }
      in_.expect("{");
      parse_resource_group();
    });
  }

  void parse_resource_group() {
    in_.until("}", [&] {
      const std::string_view name = in_.name();
      in_.expect(":");
      if (in_.accept("{")) return parse_resource_group();
      module_.resources[name] = in_.value();
    });
  }

  Slots parse_use() {
    Cursor start = in_;
    const std::string_view name = sigil_name("%");
    const int64_t index = in_.accept("#") ? in_.integer() : 0;
    for (size_t depth = scopes_.size(); depth-- > function_depth_;) {
      const auto found = scopes_[depth].find(name);
      if (found != scopes_[depth].end() && index >= 0 && index < std::ssize(found->second)) {
        return found->second[index];
      }
    }
    start.reject_instead_of("a value that is defined before it is used");
  }

  Slots define(const Type& type, Slots& all, std::vector<TensorType>& types, Operation& op) {
    Slots slots;
    for (const TensorType& leaf : type.leaves) {
      slots.push_back(next_slot_++);
      all.push_back(slots.back());
      types.push_back(leaf);
    }
    if (op.foreign_type.empty()) op.foreign_type = type.foreign;
    return slots;
  }

  std::string_view parse_location() {
    if (!in_.accept("loc(")) return {};
    const std::string_view location = in_.value();
    in_.expect(")");
    return location;
  }

  void parse_attributes(Operation& op) {
    for (const auto& [name, value] : parse_entries(in_, "}")) {
      const auto alias = value.starts_with('#') ? aliases_.find(value) : aliases_.end();
      op.attributes[name] = alias == aliases_.end() ? value : alias->second;
    }
  }

  void parse_region(Operation& op) {
    Block block{.first = next_slot_};
    scopes_.emplace_back();
    in_.expect("{");
    if (in_.accept("^")) {
      in_.word();
      if (in_.accept("(")) {
        in_.until(")", [&] {
          const std::string_view name = sigil_name("%");
          in_.expect(":");
          scopes_.back()[name] = {define(parse_type(in_), block.arguments, block.types, op)};
          block.names.resize(block.types.size(), parse_location());
        });
      }
      in_.expect(":");
    }
    while (in_.peek() != '}') parse_operation(block);
    if (!block.operations.empty() && block.operations.back().name.ends_with(".return")) {
      block.results = std::move(block.operations.back().operands);
      block.operations.pop_back();
    } else if (op.name == "func.func" && !block.operations.empty()) {
      in_.reject_instead_of("a return");
    }
    in_.expect("}");
    block.end = next_slot_;
    scopes_.pop_back();
    op.regions.push_back(std::move(block));
  }

  // A function sees no value from outside, and numbers its own from 0.
  void parse_regions(Operation& op) {
    if (op.name != "func.func") return in_.until(")", [&] { parse_region(op); });
    const Slot outer_slot = std::exchange(next_slot_, 0);
    const size_t outer_depth = std::exchange(function_depth_, scopes_.size());
    in_.until(")", [&] { parse_region(op); });
    next_slot_ = outer_slot;
    function_depth_ = outer_depth;
  }

  std::string_view parse_op_name() {
    if (in_.peek() >= 'a' && in_.peek() <= 'z') {
      const Position position = module_.text->position_of(in_.place());
      fail<PrettyFormError>(
          "from_stablehlo: line {}, column {}: '{}' is not in MLIR's generic form. Print the "
          "module with print_generic_op_form, or read it from Python.",
          position.line, position.column, excerpt(in_.word()));
    }
    if (in_.peek() != '"') in_.reject_instead_of("an op");
    return in_.quoted();
  }

  // Leaves only the element's tensors as operands, so that the op just passes them on.
  void pick_element(Operation& op, const std::vector<Type>& operands, Cursor& start) const {
    const auto entry = op.attributes.find("index");
    const int64_t index = entry == op.attributes.end() ? -1 : in_.over(entry->second).integer();
    if (operands.size() != 1 || index < 0 || index >= std::ssize(operands[0].element_ends) ||
        operands[0].leaves.size() != op.operands.size()) {
      start.reject_instead_of("a tuple and the index of one of its elements");
    }
    const std::vector<size_t>& ends = operands[0].element_ends;
    op.operands.resize(ends[index]);
    const auto first = static_cast<int64_t>(index == 0 ? 0 : ends[index - 1]);
    op.operands.erase(op.operands.begin(), op.operands.begin() + first);
  }

  void parse_operation(Block& block) {
    Cursor start = in_;
    std::vector<std::pair<std::string_view, int64_t>> names;
    if (in_.peek() == '%') {
      in_.until("=", [&] {
        const std::string_view name = sigil_name("%");
        names.emplace_back(name, in_.accept(":") ? in_.integer() : 1);
      });
    }
    Operation op{parse_op_name()};
    in_.expect("(");
    in_.until(")", [&] {
      const Slots slots = parse_use();
      op.operands.insert(op.operands.end(), slots.begin(), slots.end());
    });
    if (in_.accept("<{")) {
      parse_attributes(op);
      in_.expect(">");
    }
    if (in_.accept("(")) parse_regions(op);
    if (in_.accept("{")) parse_attributes(op);
    in_.expect(":");
    const std::vector<Type> operands = parse_types(in_);
    in_.expect("->");
    const std::vector<Type> results = parse_types(in_);
    op.location = parse_location();
    if (op.name == "stablehlo.get_tuple_element") pick_element(op, operands, start);

    auto result = results.begin();
    for (const auto& [name, count] : names) {
      if (count > results.end() - result) start.reject_instead_of("a type for each result");
      std::vector<Slots> values;
      values.reserve(count);
      for (int64_t i = 0; i < count; ++i) {
        values.push_back(define(*result++, op.results, op.types, op));
      }
      scopes_.back()[name] = std::move(values);
    }
    while (result != results.end()) define(*result++, op.results, op.types, op);
    block.operations.push_back(std::move(op));
  }

  // The first file and line that a location holds, which is the innermost of a stack of calls.
  Position resolve(std::string_view location, int depth) {
    if (const auto known = module_.locations.find(location); known != module_.locations.end()) {
      return known->second;
    }
    Position& position = module_.locations[location];
    for (Cursor in = in_.over(location); position.line == 0 && !in.is_done();) {
      const char* begin = in.place();
      if (in.accept("#")) {
        const auto alias = aliases_.find({begin, in.word().size() + 1});
        if (alias != aliases_.end() && depth < kMaxBracketDepth) {
          position = resolve(alias->second, depth + 1);
        }
      } else if (in.peek() == '"') {
        const std::string_view file = in.quoted();
        if (!in.accept(":")) continue;
        position = {file == "-" ? "" : file, in.integer()};  // MLIR's name for text in memory
        if (in.accept(":")) position.column = in.integer();
      } else {
        in.accept({begin, 1});
      }
    }
    return position;
  }

  // JAX gives each argument of a function the location `loc("params['w']")`, or an alias of it.
  std::string_view name_in(std::string_view location) const {
    if (const auto alias = aliases_.find(location); alias != aliases_.end())
      location = alias->second;
    Cursor in = in_.over(location);
    in.accept("loc(");
    if (in.peek() != '"') return {};
    const std::string_view name = in.quoted();
    return in.accept(":") ? std::string_view() : name;  // the first is a file, with its line
  }

  void resolve_all(const Operation& op) {
    resolve(op.location, 0);
    for (const Block& block : op.regions) {
      for (const Operation& inner : block.operations) resolve_all(inner);
    }
  }

  void collect(Block& block) {
    for (Operation& op : block.operations) {
      const auto symbol = op.attributes.find("sym_name");
      if (op.name == "builtin.module") {
        module_.attributes = op.attributes;
        for (Block& inner : op.regions) collect(inner);
      } else if (symbol != op.attributes.end()) {
        resolve_all(op);
        for (Block& body : op.regions) {
          for (std::string_view& name : body.names) name = name_in(name);
        }
        const std::string_view name = in_.over(symbol->second).quoted();
        module_.symbols[name] = std::move(op);
      }
    }
  }

  Module& module_;
  Cursor in_;
  Dictionary aliases_;
  std::vector<Scope> scopes_;
  size_t function_depth_ = 0;
  Slot next_slot_ = 0;
};

}  // namespace

Position Module::position_of(const Operation& op, const Position& outer) const {
  const auto found = locations.find(op.location);
  if (found != locations.end() && found->second.line > 0) return found->second;
  return is_converted ? outer : text->position_of(op.name.data() - 1);
}

Module parse(std::unique_ptr<Text> text) {
  Module module{std::move(text)};
  Parser(module).run();
  return module;
}

Dictionary parse_entries(Cursor& cursor, std::string_view close) {
  Dictionary entries;
  cursor.until(close, [&] {
    const std::string_view name = cursor.name();
    entries[name] = cursor.accept("=") ? cursor.value() : name.substr(name.size());
  });
  return entries;
}

std::optional<TensorType> parse_tensor_type(Cursor cursor) {
  if (!cursor.accept("tensor<")) return std::nullopt;
  TensorType type;
  while (cursor.peek() >= '0' && cursor.peek() <= '9') {
    type.shape.push_back(cursor.integer());
    cursor.expect("x");
  }
  const std::string_view element = cursor.value();
  const auto* found = std::find(kElementNames.begin(), kElementNames.end(), element);
  if (found == kElementNames.end()) return std::nullopt;
  type.dtype = static_cast<DType>(found - kElementNames.begin());
  try {
    check_shape("", type.shape);
  } catch (const ShapeError&) {
    return std::nullopt;
  }
  return type;
}

}  // namespace shardwise::stablehlo
