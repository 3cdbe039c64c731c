#include "mesh/model_layouts.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "meshes.h"

namespace shardwise::python {
namespace {

using namespace nb::literals;

LayoutRule to_rule(const Mesh& mesh, nb::handle pattern, nb::handle spec) {
  std::string text;
  if (!nb::try_cast(pattern, text)) {
    fail<ShardingError>(R"(shard_module: {} is no pattern. Give a str, such as "*.mlp.up.weight".)",
                        nb::repr(pattern).c_str());
  }
  if (!nb::isinstance<Sharding>(spec)) {
    return {text, mesh, to_spec(fmt::format("shard_module: '{}'", text).c_str(), spec)};
  }
  const auto& sharding = nb::cast<const Sharding&>(spec);
  const bool fits_any_rank = sharding == Sharding(sharding.mesh(), {}, sharding.shape());
  return {text, sharding.mesh(), fits_any_rank ? Spec() : sharding.spec()};
}

ModelLayout layout_by_patterns(const ModelParameters& parameters, const Mesh& mesh,
                               const nb::typed<nb::dict, nb::any, nb::any>& patterns) {
  std::vector<LayoutRule> rules;
  for (const auto [pattern, spec] : patterns) rules.push_back(to_rule(mesh, pattern, spec));
  return layout_by_rules(parameters, rules);
}

// JSON holds an uneven cut as {"axes": ..., "sizes": [...]}.
nb::typed<nb::dict, nb::str, nb::any> patterns_as_json(const ModelParameters& parameters) {
  nb::dict patterns;
  for (const auto& [pattern, spec] : patterns_of(parameters)) {
    nb::list entries;
    for (const Split& split : spec) {
      const nb::object axes = axes_of(split);
      const nb::handle dict(reinterpret_cast<PyObject*>(&PyDict_Type));
      entries.append(split.sizes ? dict("axes"_a = axes, "sizes"_a = *split.sizes) : axes);
    }
    patterns[nb::cast(pattern)] = nb::tuple(entries);
  }
  return patterns;
}

}  // namespace

void bind_model_layouts(nb::module_& module) {
  using Role = ModelParameter::Role;
  nb::enum_<Role>(module, "Role", "What tensor parallelism does with a parameter.")
      .value("OTHER", Role::Other)
      .value("COLUMN_PARALLEL", Role::ColumnParallel)
      .value("ROW_PARALLEL", Role::RowParallel)
      .value("TABLE", Role::Table);
  nb::class_<StackedExperts>(module, "StackedExperts", "A weight with experts on dimension 0.")
      .def(nb::init<std::optional<int>, int64_t>(), "hidden_dim"_a.none(), "entries_per_unit"_a);
  nb::class_<ModelParameter>(module, "ModelParameter", "All that a model's layout depends on.")
      .def(nb::init<std::vector<std::string>, Shape, std::optional<Sharding>, Role,
                    std::optional<StackedExperts>>(),
           "names"_a, "shape"_a, "annotation"_a.none(), "role"_a, "experts"_a.none());
  module.def("layout_by_patterns", layout_by_patterns, "parameters"_a, "mesh"_a, "patterns"_a);
  module.def("fully_sharded", fully_sharded, "parameters"_a, "mesh"_a, "axes"_a);
  module.def("tensor_parallel", tensor_parallel, "parameters"_a, "mesh"_a, "axis"_a, "others"_a);
  module.def("axes_within_stage", axes_within_stage, "mesh"_a);
  nb::class_<AxisUses>(module, "AxisUses", "What the axes of a mesh are for, by their names.")
      .def(nb::init<const Mesh&>(), "mesh"_a)
      .def_ro("batch", &AxisUses::batch)
      .def_ro("replica", &AxisUses::replica)
      .def_ro("context", &AxisUses::context)
      .def_ro("model", &AxisUses::model);
  module.def("by_axis_names", by_axis_names, "parameters"_a, "mesh"_a);
  module.def("optimizer_state_layout", optimizer_state_layout, "weight"_a, "stacks_experts"_a);
  module.def("patterns_of", patterns_as_json, "parameters"_a);
}

}  // namespace shardwise::python
