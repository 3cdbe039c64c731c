#include "support/graph_text.h"

#include <cctype>
#include <set>
#include <sstream>
#include <stdexcept>

#include "base/dtype.h"
#include "ir/ops.h"

namespace shardwise::test {
namespace {

// Attrs only refers to its names.
std::string_view interned(const std::string& name) {
  static std::set<std::string> names;
  return *names.insert(name).first;
}

class Parser {
 public:
  Parser(std::string_view text, const Mesh& mesh) : rest_(text), mesh_(mesh) {}

  ir::Graph graph() {
    while (!take("return")) node();
    graph_.set_outputs(values());
    return std::move(graph_);
  }

  // `open` gets the dimensions that are written as "?".
  Layout layout(const Shape& shape, std::vector<size_t>* open = nullptr) {
    Layout result{mesh_, {}};
    expect("<");
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      if (dim > 0) expect(",");
      const bool is_open = open != nullptr && take("?");
      if (is_open) open->push_back(dim);
      result.dims.push_back(is_open ? Cuts::whole(shape[dim]) : cuts(shape[dim]));
    }
    expect(">");
    return result;
  }

 private:
  void node() {
    do {
      expect("%");
      if (integer() != next_value_++) refuse("the next value's number");
    } while (take(","));
    expect("=");
    const ir::Op* op = ir::ops::find(word());
    if (op == nullptr) refuse("an op");
    const double number = op == &ir::ops::constant ? std::stod(word()) : 0;
    const ir::Values operands = values();
    ir::Attrs attributes = attrs(operands);

    ir::Types types;
    std::vector<std::optional<Layout>> layouts;
    for (bool more = take(":"); more; more = take(",")) {
      types.push_back({dtype_named(word()).value(), list()});
      layouts.push_back(sees("<") ? std::optional(layout(types.back().shape)) : std::nullopt);
    }
    if (!sees("\n")) refuse("the end of the line");
    rest_.remove_prefix(1);

    if (op == &ir::ops::constant) {
      const DType dtype = types.at(0).dtype;
      attributes = {{"dtype", dtype}, {"bits", static_cast<int64_t>(element_bits(dtype, number))}};
    }
    if (op == &ir::ops::parameter) {
      graph_.add_input(types.at(0));
    } else if (types.empty()) {
      graph_.add(*op, operands, attributes);
    } else {
      graph_.add(*op, operands, attributes, types, {});
    }
    for (size_t i = 0; i < layouts.size(); ++i) {
      if (layouts[i]) graph_.set_layout(graph_.nodes().back().results[i], *layouts[i]);
    }
  }

  ir::Values values() {
    ir::Values result;
    while (take("%")) result.push_back(static_cast<ir::ValueId>(integer()));
    return result;
  }

  ir::Attrs attrs(const ir::Values& operands) {
    ir::Attrs result;
    if (!take("{")) return result;
    while (!take("}")) {
      const std::string_view name = interned(word());
      expect("=");
      result = result.with(name, attr_value(operands));
    }
    return result;
  }

  ir::Attrs::Value attr_value(const ir::Values& operands) {
    if (sees("[")) return list();
    if (take("{")) return region();
    if (sees("<")) return sharding(graph_.shape(operands.at(0)));
    if (take("\"")) {
      std::string text = word();
      expect("\"");
      return text;
    }
    const std::string text = word();
    if (const std::optional<DType> dtype = dtype_named(text)) return *dtype;
    if (contains(kReducerNames, text)) return reducer_named(text);
    if (text.find_first_of(".en") != std::string::npos) return std::stod(text);
    return int64_t{std::stoll(text)};
  }

  ir::Region region() {
    expect("\n");
    Parser inner(rest_, mesh_);
    auto body = std::make_shared<const ir::Graph>(inner.graph());
    rest_ = inner.rest_;
    expect("\n");
    expect("}");
    return body;
  }

  Sharding sharding(const Shape& shape) {
    std::vector<size_t> open;
    Spec spec = Sharding(layout(shape, &open)).spec();
    for (size_t dim : open) spec[dim].any = true;
    return {mesh_, spec, shape};
  }

  Cuts cuts(int64_t length) {
    std::vector<int> axes;
    for (bool more = !take("_"); more; more = take("*")) axes.push_back(mesh_.axis_index(word()));
    if (!take("(")) return Cuts::even(mesh_, axes, length);
    std::vector<Range> parts;
    do {
      const int64_t first = integer();
      const int64_t last_end = parts.empty() ? 0 : parts.back().end;
      parts.push_back(take(":") ? Range{first, integer()} : Range{last_end, last_end + first});
    } while (take(","));
    expect(")");
    return {axes, parts};
  }

  Ints list() {
    Ints result;
    expect("[");
    while (!take("]")) {
      if (!result.empty()) expect(",");
      result.push_back(integer());
    }
    return result;
  }

  int64_t integer() { return std::stoll(word()); }

  std::string word() {
    skip_spaces();
    size_t length = 0;
    while (length < rest_.size() && (std::isalnum(rest_[length]) != 0 ||
                                     contains(std::string_view("_.+-"), rest_[length]))) {
      ++length;
    }
    if (length == 0) refuse("a word or a number");
    std::string result(rest_.substr(0, length));
    rest_.remove_prefix(length);
    return result;
  }

  void skip_spaces() { rest_.remove_prefix(std::min(rest_.find_first_not_of(' '), rest_.size())); }

  bool sees(std::string_view token) {
    skip_spaces();
    return rest_.starts_with(token);
  }

  bool take(std::string_view token) {
    if (!sees(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) refuse(token);
  }

  [[noreturn]] void refuse(std::string_view wanted) const {
    throw std::invalid_argument(fmt::format("expected {} before: {}", wanted, rest_.substr(0, 60)));
  }

  std::string_view rest_;
  const Mesh& mesh_;
  ir::Graph graph_;
  ir::ValueId next_value_ = 0;
};

}  // namespace

ir::Graph parse_graph(std::string_view text, const Mesh& mesh) {
  return Parser(lines(text), mesh).graph();
}

Layout parse_layout(std::string_view text, const Mesh& mesh, const Shape& shape) {
  return Parser(text, mesh).layout(shape);
}

std::string lines(std::string_view text) {
  std::istringstream stream{std::string(text)};
  std::string result;
  for (std::string line; std::getline(stream >> std::ws, line);) result += line + "\n";
  return result;
}

}  // namespace shardwise::test
