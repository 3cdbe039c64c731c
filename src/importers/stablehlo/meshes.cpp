#include "importers/stablehlo/meshes.h"

#include <utility>

#include "base/error.h"
#include "importers/stablehlo/manual_regions.h"
#include "importers/stablehlo/translator.h"
#include "lazy/scopes.h"
#include "transforms/shard_map.h"

namespace shardwise::stablehlo {
namespace {

constexpr std::string_view kTiled = "{devices=";

std::vector<Mesh::Axis> read_axes(Cursor in) {
  std::vector<Mesh::Axis> axes;
  in.expect("#sdy.mesh<");
  if (!in.accept("[")) return axes;
  in.until("]", [&] {
    const std::string_view name = in.quoted();
    in.expect("=");
    axes.push_back({std::string(name), in.integer()});
  });
  return axes;
}

// `{"a", "b"}`, `{?}` or `{"a", ?}p1`. Part of an axis, `"a":(1)2`, leaves the dimension open.
Split read_split(Cursor& in) {
  Split split;
  bool has_part = false;
  in.expect("{");
  in.until("}", [&] {
    if (in.accept("?")) {
      split.any = split.axes.empty();
      return;
    }
    split.axes.emplace_back(in.quoted());
    if (!in.accept(":")) return;
    has_part = true;
    in.value();
  });
  if (in.peek() == 'p') in.word();
  return has_part ? Split{.any = true} : split;
}

// `backend_config = "unspecified_dims=[0,2]"`
Ints open_dims_of(const Module& module, const Dictionary& attributes) {
  const auto config = attributes.find("backend_config");
  if (config == attributes.end()) return {};
  Cursor in = module.read(config->second);
  return in.accept("\"unspecified_dims=[") ? in.integers() : Ints();
}

}  // namespace

Meshes::Meshes(const Module& module, std::optional<Mesh> given)
    : module_(module), given_(std::move(given)) {
  for (const auto& symbol : module.symbols) survey(symbol.second);
  std::vector<Tiling> tilings;
  tilings.reserve(tilings_.size());
  for (const auto& entry : tilings_) tilings.push_back(entry.second);
  if (has_manual_region_) append(tilings, groups_);
  const Fields fields(module, module.attributes);
  common_axes_ = common_axes(tilings, fields.integer("mhlo.num_partitions", 1));
}

void Meshes::survey(const Operation& op) {
  has_manual_region_ |=
      op.name == "sdy.manual_computation" || is_custom_call(op, "SPMDShardToFullShape");
  survey_groups(op);
  for (const char* name : {"mhlo.sharding", "arg_attrs", "res_attrs"}) {
    const auto found = op.attributes.find(name);
    const std::string_view text = found == op.attributes.end() ? "" : found->second;
    for (size_t at = 0; (at = text.find(kTiled, at)) != std::string_view::npos; ++at) {
      const std::string_view tiling = text.substr(at, text.find('}', at) - at);
      if (!tilings_.contains(tiling)) tilings_[tiling] = read_tiling(module_.read(tiling));
    }
  }
  for (const Block& block : op.regions) {
    for (const Operation& inner : block.operations) survey(inner);
  }
}

// A collective may span an axis that no sharding tells apart from its neighbour.
void Meshes::survey_groups(const Operation& op) {
  const auto found = op.attributes.find("replica_groups");
  if (found == op.attributes.end()) return;
  const std::string_view text = found->second;
  const std::optional<TensorType> type =
      parse_tensor_type(module_.read(text.substr(text.rfind(':') + 1)));
  // Each device is listed, so a count beyond the text's length is not worth reading.
  if (!type || type->rank() != 2 || element_count(type->shape) > std::ssize(text)) return;
  Ints devices = Fields(module_, op.attributes).integers("replica_groups");
  if (devices.empty() || std::ssize(devices) != element_count(type->shape)) return;
  Tiling tiling{std::ssize(devices), {{}}};
  devices.resize(type->shape[1]);
  for (const Digit& digit : digits_of(devices).value_or(std::vector<Digit>())) {
    append(tiling.dims[0], {{digit.stride * digit.size, 1}, digit});
  }
  groups_.push_back(std::move(tiling));
}

std::optional<Mesh> Meshes::manual_mesh() {
  if (common_axes_.empty()) return std::nullopt;
  return used({placed(common_axes_), {}, {}}).mesh();
}

std::optional<Spec> Meshes::manual_spec(const Dictionary& attributes, size_t rank) {
  const auto attribute = attributes.find("mhlo.sharding");
  if (attribute == attributes.end()) return Spec(rank);
  const std::string_view text = module_.read(attribute->second).quoted();
  const auto found = tilings_.find(text.substr(0, text.find('}')));
  if (found == tilings_.end()) return Spec(rank);
  const std::optional<Mesh> mesh = manual_mesh();
  if (!mesh) return Spec(rank);
  std::optional<Spec> spec = spec_on(*mesh, found->second);
  if (!spec || found->second.is_reordered) return std::nullopt;
  spec->resize(rank);
  return spec;
}

Sharding Meshes::used(Sharding sharding) {
  if (!first_used_) first_used_ = sharding.mesh();
  return sharding;
}

Mesh Meshes::placed(const std::vector<Mesh::Axis>& axes) const {
  Mesh own(axes);
  if (!given_) return own;
  const auto is_named = [&](const Mesh::Axis& axis) {
    return std::any_of(given_->shape().begin(), given_->shape().end(),
                       [&](const Mesh::Axis& other) { return other.name == axis.name; });
  };
  if (!has_manual_region_ && std::all_of(axes.begin(), axes.end(), is_named)) return *given_;
  if (given_->size() == own.size()) return given_->reshape(axes);
  fail<ShardingError>(
      "from_stablehlo: the program is annotated for {}, but the arguments are on {}. Put them on "
      "a mesh with {} devices{}.",
      own.to_string(), given_->to_string(), own.size(),
      has_manual_region_ ? ", for its shard_map is written for that many"
                         : ", or with those axis names");
}

std::optional<Sharding> Meshes::read_sdy(Cursor in, const Shape& shape) {
  in.accept("#sdy.sharding");
  in.expect("<");
  in.expect("@");
  const auto symbol = module_.symbols.find(Cursor(in).name());
  if (symbol == module_.symbols.end()) in.reject_instead_of("a mesh of this module");
  in.name();
  const std::vector<Mesh::Axis> axes =
      read_axes(Fields(module_, symbol->second.attributes).read("mesh"));
  if (axes.empty()) return std::nullopt;

  Spec spec;
  in.expect(",");
  in.expect("[");
  in.until("]", [&] { spec.push_back(read_split(in)); });
  while (in.accept(",")) {
    if (in.accept("unreduced")) in.reject("an unreduced sharding is not supported. Reduce it.");
    in.value();
  }
  return used({placed(axes), spec, shape, "sdy.sharding"});
}

std::optional<Sharding> Meshes::read_hlo(Cursor in, const Shape& shape, const Ints& open_dims) {
  const std::string_view text = in.value();
  Spec spec(shape.size());
  std::optional<Mesh> mesh;
  if (text.starts_with("{replicated") && !common_axes_.empty()) {
    mesh = given_ ? *given_ : placed(common_axes_);
  } else if (text.starts_with(kTiled) && text.find("manual") == std::string_view::npos) {
    const auto found = tilings_.find(text.substr(0, text.find('}')));
    need(found != tilings_.end() && found->second.dims.size() >= shape.size(),
         "a sharding with a count for each dimension");
    const Tiling& tiling = found->second;
    mesh = given_;
    if (!mesh || !spec_on(*mesh, tiling)) mesh = placed(common_axes_);
    if (!spec_on(*mesh, tiling)) mesh = mesh->reshape(common_axes({tiling}, 1));
    spec = spec_on(*mesh, tiling).value();
    spec.resize(shape.size());
  } else {
    return std::nullopt;
  }
  for (size_t dim = 0; dim < spec.size(); ++dim) {
    if (contains(open_dims, dim)) spec[dim] = {.any = true};
  }
  return used({*mesh, spec, shape, "mhlo.sharding"});
}

void Meshes::annotate(const Dictionary& attributes, Tensor* tensors, size_t count) {
  if (lazy::ShardScope::current() != nullptr) return;
  const auto sdy = attributes.find("sdy.sharding");
  const auto hlo = attributes.find("mhlo.sharding");
  const bool is_sdy = sdy != attributes.end();
  if (!is_sdy && hlo == attributes.end()) return;

  Cursor in = module_.read(is_sdy ? sdy->second : module_.read(hlo->second).quoted());
  if (is_sdy) {
    in.accept("#sdy.sharding_per_value<[");
  } else if (Cursor inner = in; inner.accept("{") && inner.peek() == '{') {
    in = inner;
  }
  for (size_t i = 0; i < count && !in.is_done(); ++i) {
    const Cursor entry = module_.read(in.value());
    const Shape& shape = tensors[i].shape();
    const std::optional<Sharding> sharding =
        is_sdy ? read_sdy(entry, shape) : read_hlo(entry, shape, open_dims_of(module_, attributes));
    if (sharding) tensors[i] = shard(tensors[i], *sharding);
    if (!in.accept(",")) break;
  }
}

Tensors Meshes::annotated(const Operation& op, Tensors results) {
  annotate(op.attributes, results.data(), results.size());
  return results;
}

Tensors Meshes::annotated(const Operation& function, std::string_view list, Tensors tensors) {
  const std::vector<Dictionary> dictionaries = dictionaries_of(module_, function, list);
  if (dictionaries.size() == 1) {  // which may be that of a tuple
    annotate(dictionaries[0], tensors.data(), tensors.size());
  } else if (dictionaries.size() == tensors.size()) {
    for (size_t i = 0; i < tensors.size(); ++i) annotate(dictionaries[i], &tensors[i], 1);
  }
  return tensors;
}

std::vector<Dictionary> dictionaries_of(const Module& module, const Operation& function,
                                        std::string_view list) {
  std::vector<Dictionary> dictionaries;
  const auto found = function.attributes.find(list);
  if (found == function.attributes.end()) return dictionaries;
  Cursor in = module.read(found->second);
  in.expect("[");
  in.until("]", [&] {
    in.expect("{");
    dictionaries.push_back(parse_entries(in, "}"));
  });
  return dictionaries;
}

}  // namespace shardwise::stablehlo
