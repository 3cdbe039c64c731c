#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "gil.h"
#include "importers/stablehlo/imported.h"

namespace shardwise::python {

void bind_stablehlo(nb::module_& module) {
  using stablehlo::Imported;
  nb::class_<Imported>(module, "Imported", "The entry function of a StableHLO module.")
      .def(
          "__init__",
          [](Imported* self, const nb::bytes& bytes, const std::string& name, bool differentiable,
             const nb::typed<nb::callable, nb::str(nb::bytes)>& convert) {
            new (self) Imported(
                {bytes.c_str(), bytes.size()}, name, differentiable, [&](std::string_view given) {
                  return nb::cast<std::string>(convert(nb::bytes(given.data(), given.size())));
                });
          },
          nb::arg("module"), nb::arg("name"), nb::arg("differentiable"), nb::arg("convert"))
      .def("__call__", &Imported::operator(), nb::arg("arguments"), nb::call_guard<WithoutGil>())
      .def("mesh_for", &Imported::mesh_for, nb::arg("given"))
      .def(
          "placeholders",
          [](const Imported& self) {
            std::vector<Tensor> tensors;
            for (const Imported::Parameter& parameter : self.parameters()) {
              tensors.push_back(placeholder(parameter.type.shape, parameter.type.dtype));
            }
            return tensors;
          },
          "One for each argument.")
      .def(
          "names",
          [](const Imported& self) {
            std::vector<nb::bytes> names;
            for (const Imported::Parameter& parameter : self.parameters()) {
              names.emplace_back(parameter.name.data(), parameter.name.size());
            }
            return names;
          },
          "Of each argument, or empty if the module has none.")
      .def(
          "donated",
          [](const Imported& self) {
            std::vector<size_t> positions;
            for (size_t i = 0; i < self.parameters().size(); ++i) {
              if (self.parameters()[i].is_donated) positions.push_back(i);
            }
            return positions;
          },
          "The positions of the arguments that the module marks as donated.");
  module.def("stablehlo_ops", stablehlo::supported_ops, "The ops that from_stablehlo reads.");
}

}  // namespace shardwise::python
