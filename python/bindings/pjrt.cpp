#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "backends/pjrt/discovery.h"
#include "base/error.h"
#include "bindings.h"
#include "gil.h"
#include "mesh/plugin.h"
#include "transforms/jit/trace.h"

namespace shardwise::python {
namespace {

bool is_path(nb::handle object) {
  return nb::isinstance<nb::str>(object) || nb::isinstance<nb::bytes>(object) ||
         nb::hasattr(object, "__fspath__");
}

std::string to_path(nb::handle object) {
  const nb::bytes bytes(nb::module_::import_("os").attr("fsencode")(object));
  return {bytes.c_str(), bytes.size()};
}

std::vector<std::string> package_folders() {
  std::vector<std::string> folders;
  for (nb::handle folder : nb::module_::import_("sys").attr("path")) {
    if (is_path(folder)) folders.push_back(to_path(folder));
  }
  return folders;
}

std::string find_plugin(nb::handle path_or_name) {
  if (!is_path(path_or_name)) {
    fail<DTypeError>(R"(PjrtBackend: got a {}. Give a path, or a name such as "cpu" or "cuda".)",
                     nb::inst_name(path_or_name).c_str());
  }
  const nb::object path = nb::module_::import_("os.path").attr("expanduser")(path_or_name);
  return pjrt::find_plugin(to_path(path), package_folders());
}

PjrtBackend::Options to_options(nb::handle given) {
  PjrtBackend::Options options;
  if (!given.is_none() && !nb::try_cast(given, options)) {
    fail<DTypeError>(
        "PjrtBackend: the options are {}. Give a dict from names to bools, ints, floats or strs.",
        nb::str(nb::module_::import_("reprlib").attr("repr")(given)).c_str());
  }
  return options;
}

}  // namespace

void bind_pjrt(nb::module_& module) {
  nb::class_<PjrtBackend>(
      module, "PjrtBackend",
      "The devices of a PJRT plugin, for a Mesh's `backend`: the path of the plugin's library, or\n"
      "the name of an installed one, such as \"cpu\" or \"cuda\". `options` are the plugin's own.\n"
      "Equal arguments give the same backend.")
      .def(
          "__init__",
          [](PjrtBackend* self, nb::handle path_or_name, nb::handle options) {
            const std::string path = find_plugin(path_or_name);
            const PjrtBackend::Options values = to_options(options);
            const WithoutGil unlocked;
            new (self) PjrtBackend(path, values);
          },
          nb::arg("path_or_name").none(), nb::arg("options") = nb::none(),
          nb::sig("def __init__(self, path_or_name: str | os.PathLike[str], options: "
                  "collections.abc.Mapping[str, bool | int | float | str] | None = None) -> None"))
      .def_prop_ro(
          "device_count", [](const PjrtBackend& self) { return self.impl()->device_count; },
          "In all processes. Their ids count from 0.")
      .def(
          "__eq__",
          [](const PjrtBackend& self, nb::handle other) -> nb::object {
            if (!nb::isinstance<PjrtBackend>(other)) return nb::not_implemented();
            return nb::bool_(self == nb::cast<const PjrtBackend&>(other));
          },
          nb::arg("other").none(), nb::sig("def __eq__(self, other: object, /) -> bool"))
      .def("__hash__", [](const PjrtBackend& self) { return nb::hash(nb::cast(self.to_string())); })
      .def("__repr__", &PjrtBackend::to_string)
      .def("__reduce__",
           [](const PjrtBackend& self) -> nb::typed<nb::tuple, nb::any, nb::ellipsis> {
             const std::string& path = self.impl()->path;
             return nb::make_tuple(
                 nb::type<PjrtBackend>(),
                 nb::make_tuple(nb::bytes(path.data(), path.size()), self.impl()->options));
           });
  module.def(
      "to_stablehlo", [](const Staged& staged) { return staged.compiled->to_stablehlo(); },
      nb::arg("staged"), nb::call_guard<WithoutGil>());
  module.def(
      "vendor_peak_bytes",
      [](const Staged& staged) {
        std::vector<std::string> folders = package_folders();
        const WithoutGil unlocked;
        return staged.compiled->vendor_peak_bytes(std::move(folders));
      },
      nb::arg("staged"));
}

}  // namespace shardwise::python
