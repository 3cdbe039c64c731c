#include "importers/stablehlo/imported.h"

#include <charconv>
#include <mutex>
#include <utility>

#include "execution/evaluate.h"
#include "importers/stablehlo/manual_regions.h"
#include "importers/stablehlo/translator.h"
#include "lazy/handle.h"
#include "lazy/scopes.h"
#include "shardwise/stablehlo.h"
#include "transforms/gradient_rules.h"
#include "transforms/trace_body.h"

namespace shardwise {
namespace stablehlo {
namespace {

constexpr const char* kName = "from_stablehlo";
constexpr const char* kNoGradient =
    "a StableHLO module records neither stop_gradient nor custom rules, so its gradient may not be "
    "the original's. Give from_stablehlo a jax.export.Exported, which brings its own, or pass "
    "differentiable=True for the gradient of the module's arithmetic.";
constexpr std::string_view kBytecodeMagic = "ML\xEFR";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

Module read_module(std::string&& bytes, const std::string& name,
                   const Imported::Converter& convert) {
  const auto parse_text = [&](std::string text) {
    return parse(std::make_unique<Text>(std::move(text), name));
  };
  const auto parse_converted = [&] {
    Module module = parse_text(convert(bytes));
    module.is_converted = true;
    return module;
  };
  if (bytes.starts_with(kBytecodeMagic)) {
    if (!convert) Text("", name).reject({}, "bytecode can only be read from Python.");
    return parse_converted();
  }
  if (bytes.starts_with(kByteOrderMark)) bytes.erase(0, kByteOrderMark.size());
  if (!convert) return parse_text(std::move(bytes));
  try {
    return parse_text(bytes);
  } catch (const PrettyFormError&) {
    return parse_converted();  // the first parse has checked the text's limits
  }
}

// `main`, or else the one function that is not private.
const Operation& entry_of(const Module& module) {
  std::vector<const Operation*> candidates;
  for (const auto& [name, op] : module.symbols) {
    if (op.name != "func.func" || op.regions.size() != 1) continue;
    if (name == "main") return op;
    const auto visibility = op.attributes.find("sym_visibility");
    if (visibility == op.attributes.end() || visibility->second == "\"public\"") {
      candidates.push_back(&op);
    }
  }
  if (candidates.size() == 1) return *candidates[0];
  module.text->reject({}, "it is not clear which function to run. Name one \"main\".");
}

// MLIR writes a byte that is not printable as a backslash and two hexadecimal digits.
std::string unescaped(std::string_view text) {
  std::string plain;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] != '\\' || i + 1 == text.size()) {
      plain += text[i];
      continue;
    }
    const std::string_view digits = text.substr(i + 1, 2);
    unsigned char byte = 0;
    const char* end = std::from_chars(digits.data(), digits.data() + digits.size(), byte, 16).ptr;
    const bool is_code = end - digits.data() == 2;
    plain += is_code ? static_cast<char>(byte) : digits[0];
    i += is_code ? 2 : 1;
  }
  return plain;
}

struct Translation {
  std::optional<Mesh> given;
  std::optional<Mesh> mesh;  // of its annotations
  TracedBody body;
};

std::shared_ptr<const Translation> translate(const Module& module,
                                             const std::optional<Mesh>& given) {
  const Operation& entry = entry_of(module);
  std::vector<StandIn> stand_ins;
  for (const TensorType& type : entry.regions[0].types) stand_ins.push_back({type});
  try {
    Meshes meshes(module, given);
    // As under jit, the numbers in rules become constants.
    const lazy::TransformScope scope(lazy::TransformScope::Kind::Jit);
    const auto run = [&](const Tensors& arguments) {
      return Translator(module, meshes).call(entry, arguments);
    };
    TracedBody body = trace_body(kName, run, stand_ins);
    return std::make_shared<Translation>(Translation{given, meshes.first_used(), std::move(body)});
  } catch (const ShapeError& error) {
    module.text->reject(module.position_of(entry),
                        fmt::format("func.func is not valid: {}", error.what()));
  } catch (const ShardingError& error) {
    if (given) throw;
    module.text->reject(module.position_of(entry), error.what());
  }
}

// A Python float becomes what the program declares.
Tensor checked_argument(const Tensor& argument, const TensorType& type, size_t index) {
  const std::optional<Tensor> exact = is_float(type.dtype) ? weak_value(argument) : std::nullopt;
  Tensor x = exact ? prim::convert(*exact, type.dtype) : argument;
  if (x.shape() != type.shape) {
    fail<ShapeError>(
        "from_stablehlo: argument {} has shape {}, but the program takes {}. Export it for that "
        "shape.",
        index, to_string(x.shape()), to_string(type.shape));
  }
  if (x.dtype() != type.dtype) {
    fail<DTypeError>(
        "from_stablehlo: argument {}, of shape {}, is {}, but the program takes {}. Cast it with "
        "astype.",
        index, to_string(x.shape()), name_of(x.dtype()), name_of(type.dtype));
  }
  return x;
}

}  // namespace

struct Imported::State {
  // The mesh of the arguments matters only to a module with annotations.
  std::shared_ptr<const Translation> translation_for(const std::optional<Mesh>& given) {
    if (!given || !own->mesh) return own;
    const std::lock_guard lock(mutex);
    if (!latest || latest->given != given) latest = translate(module, given);
    return latest;
  }

  Module module;
  bool is_differentiable = false;
  std::vector<Parameter> parameters;
  std::shared_ptr<const Translation> own;  // on the module's own meshes
  std::shared_ptr<const Translation> latest;
  std::mutex mutex;
};

Imported::Imported(std::string module, const std::string& name, bool differentiable,
                   const Converter& convert)
    : state_(std::make_shared<State>()) {
  state_->module = read_module(std::move(module), name, convert);
  outline_manual_regions(state_->module);
  state_->is_differentiable = differentiable;
  state_->own = translate(state_->module, std::nullopt);
  const Operation& entry = entry_of(state_->module);
  std::vector<Dictionary> attributes = dictionaries_of(state_->module, entry, "arg_attrs");
  const std::vector<TensorType>& types = entry.regions[0].types;
  std::vector<std::string_view> names = entry.regions[0].names;
  names.resize(types.size());
  if (attributes.size() != types.size()) attributes.assign(types.size(), {});
  for (size_t i = 0; i < types.size(); ++i) {
    const Dictionary& own = attributes[i];
    state_->parameters.push_back(
        {types[i], own.contains("tf.aliasing_output") || own.contains("jax.buffer_donor"),
         unescaped(names[i])});
  }
  if (!state_->own->mesh) state_->module = {};
}

const std::vector<Imported::Parameter>& Imported::parameters() const { return state_->parameters; }

std::optional<Mesh> Imported::mesh_for(const Mesh& given) const {
  return state_->translation_for(given)->mesh;
}

Tensors Imported::operator()(const Tensors& arguments) const {
  if (arguments.size() != parameters().size()) {
    fail<ShapeError>(
        "from_stablehlo: the program takes {} tensors, but got {}. Give the leaves of its "
        "arguments in order; JAX leaves out unused ones, unless jit has keep_unused=True.",
        parameters().size(), arguments.size());
  }
  lazy::Values inputs;
  std::optional<Mesh> given;
  for (size_t i = 0; i < arguments.size(); ++i) {
    inputs.push_back(lazy::value_of(checked_argument(arguments[i], parameters()[i].type, i)));
    if (!given) given = inputs.back()->lineage.mesh;
  }
  const std::shared_ptr<const Translation> translation = state_->translation_for(given);
  const TracedBody& body = translation->body;
  Tensors results;
  for (lazy::ValuePtr& value : record_graph(kName, body.graph, joined(inputs, body.captured))) {
    results.push_back(lazy::make_tensor({std::move(value), body.annotations[results.size()]}));
  }
  if (!lazy::TransformScope::is_active()) execution::flush_if_due();
  return state_->is_differentiable ? results : without_gradient(results, arguments, kNoGradient);
}

std::vector<std::string> supported_ops() {
  std::vector<std::string> names;
  for (const auto& rule : rules()) names.push_back(rule.first);
  return names;
}

}  // namespace stablehlo

TensorFunction from_stablehlo(std::string text, bool differentiable) {
  return stablehlo::Imported(std::move(text), "", differentiable);
}

}  // namespace shardwise
