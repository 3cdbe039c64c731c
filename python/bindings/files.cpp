#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include <cerrno>
#include <exception>
#include <filesystem>
#include <optional>

#include "bindings.h"
#include "shardwise/io.h"

namespace shardwise::python {
namespace {

// To the OSError that Python's own open() would raise, such as FileNotFoundError.
void translate_filesystem_error(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::filesystem::filesystem_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrnoWithFilename(PyExc_OSError, error.path1().c_str());
  }
}

}  // namespace

void bind_files(nb::module_& module) {
  nb::register_exception_translator(translate_filesystem_error);
  module.def(
      "load",
      [](const nb::bytes& encoded, const std::optional<NamedTensors>& like) {
        const std::string path(encoded.c_str(), encoded.size());
        return like ? load(path, *like) : load(path);
      },
      nb::arg("path"), nb::arg("like").none());
}

}  // namespace shardwise::python
