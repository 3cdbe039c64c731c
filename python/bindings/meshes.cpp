#include "meshes.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <limits>

#include "base/error.h"
#include "mesh/hardware.h"

namespace shardwise::python {
namespace {

nb::handle any_entry;  // the one `ANY`, which the module keeps alive

std::string shown(nb::handle object) {
  return nb::str(nb::module_::import_("reprlib").attr("repr")(object)).c_str();
}

template <class Integer>
Integer to_integer(const char* op, const char* what, nb::handle object) {
  const nb::object index = nb::steal(PyNumber_Index(object.ptr()));
  if (!index.is_valid()) PyErr_Clear();
  Integer value = 0;
  if (!index.is_valid() || PyBool_Check(object.ptr()) || !nb::try_cast(index, value)) {
    fail<ShardingError>("{}: {} cannot be {}. Give an int of at most {}.", op, shown(object), what,
                        std::numeric_limits<Integer>::max());
  }
  return value;
}

nb::list to_list(const char* op, const char* what, nb::handle object) {
  if (nb::isinstance<nb::str>(object) || !nb::isinstance<nb::iterable>(object)) {
    fail<ShardingError>("{}: {} is {}. Give a list of numbers.", op, what, shown(object));
  }
  return nb::list(object);
}

std::string to_name(const char* op, nb::handle object) {
  std::string name;
  if (!nb::try_cast(object, name)) {
    fail<ShardingError>("{}: {} is no axis name. Give a str.", op, shown(object));
  }
  return name;
}

std::vector<Mesh::Axis> to_axes(const char* op, nb::handle shape) {
  if (!nb::hasattr(shape, "items")) {
    fail<ShardingError>(R"({}: the shape is {}. Give sizes by name, as in {{"x": 2, "y": 3}}.)", op,
                        shown(shape));
  }
  std::vector<Mesh::Axis> axes;
  for (nb::handle item : shape.attr("items")()) {
    axes.push_back({to_name(op, item[0]), to_integer<int64_t>(op, "an axis's size", item[1])});
  }
  return axes;
}

std::optional<std::vector<int>> to_devices(nb::handle devices) {
  if (devices.is_none()) return std::nullopt;
  std::vector<int> ids;
  for (nb::handle id : to_list("Mesh", "devices", devices)) {
    ids.push_back(to_integer<int>("Mesh", "a device", id));
  }
  return ids;
}

Mesh make_mesh(nb::handle shape, nb::handle devices, nb::handle backend) {
  const auto mesh_on = [&](const auto& given) {
    return Mesh(to_axes("Mesh", shape), to_devices(devices), given);
  };
  if (backend.is_none()) return mesh_on(std::nullopt);
  if (nb::isinstance<Hardware>(backend)) return mesh_on(nb::cast<Hardware>(backend));
  if (nb::isinstance<PjrtBackend>(backend)) return mesh_on(nb::cast<PjrtBackend>(backend));
  fail<ShardingError>(
      "Mesh: the backend is {}. Give a Hardware, a PjrtBackend, or None for this machine's cores.",
      shown(backend));
}

nb::object backend_of(const Mesh& mesh) {
  constexpr nb::rv_policy kCopy = nb::rv_policy::copy;
  return mesh.plugin() ? nb::cast(mesh.plugin(), kCopy) : nb::cast(mesh.backend(), kCopy);
}

std::optional<std::string> stages_of(const Mesh& mesh) {
  return mesh.stages().empty() ? std::nullopt : std::optional(mesh.stages());
}

double to_rate(const char* name, nb::handle object) {
  double rate = 0;
  if (PyBool_Check(object.ptr()) || !nb::try_cast(object, rate)) {
    fail<ShardingError>("Hardware: {} is {}. Give a number.", name, shown(object));
  }
  return rate;
}

nb::typed<nb::dict, nb::str, int64_t> shape_of(const Mesh& mesh) {
  nb::dict shape;
  for (const Mesh::Axis& axis : mesh.shape()) shape[nb::cast(axis.name)] = axis.size;
  return shape;
}

Mesh submesh(const Mesh& mesh, const nb::kwargs& parts) {
  std::vector<Mesh::AxisRange> ranges;
  for (const auto& part : parts) {
    const std::string name = to_name("submesh", part.first);
    const int64_t size = mesh.shape()[mesh.axis_index(name)].size;
    const auto bound = [&](nb::handle index, int64_t if_none) {
      if (index.is_none()) return if_none;
      const int64_t value = to_integer<int>("submesh", "a position on an axis", index);
      return value < 0 ? value + size : value;
    };
    const nb::handle slice = part.second;
    if (!nb::isinstance<nb::slice>(slice) ||
        !(slice.attr("step").is_none() || slice.attr("step").equal(nb::int_(1)))) {
      fail<ShardingError>(
          "submesh: {}={} is not a slice with a step of 1. Give one, as in slice(0, 2), or list "
          "the devices in a new Mesh.",
          name, shown(slice));
    }
    ranges.push_back({name, bound(slice.attr("start"), 0), bound(slice.attr("stop"), size)});
  }
  return mesh.submesh(ranges);
}

std::vector<std::string> to_names(const char* op, nb::handle axes) {
  std::vector<std::string> names;
  if (is_list_or_tuple(axes)) {
    for (nb::handle name : axes) names.push_back(to_name(op, name));
  } else if (!axes.is_none()) {
    names.push_back(to_name(op, axes));
  }
  return names;
}

Split make_split(nb::handle axes, nb::handle sizes, nb::handle weights) {
  Split split{.axes = to_names("Split", axes)};
  if (!sizes.is_none() && !weights.is_none()) {
    fail<ShardingError>("Split: there are both sizes and weights. Give one of them.");
  }
  if (!sizes.is_none()) {
    split.sizes.emplace();
    for (nb::handle size : to_list("Split", "sizes", sizes)) {
      split.sizes->push_back(to_integer<int64_t>("Split", "a size", size));
    }
  }
  if (!weights.is_none()) {
    split.weights.emplace();
    for (nb::handle weight : to_list("Split", "weights", weights)) {
      if (!nb::try_cast(weight, split.weights->emplace_back())) {
        fail<ShardingError>("Split: {} is no weight. Give a number.", shown(weight));
      }
    }
  }
  return split;
}

nb::str describe(const Split& split) {
  if (split.any) return nb::str("ANY");
  if (split.sizes) return nb::str("Split({!r}, sizes={})").format(axes_of(split), split.sizes);
  if (!split.weights) return nb::str("Split({!r})").format(axes_of(split));
  return nb::str("Split({!r}, weights={})").format(axes_of(split), split.weights);
}

template <class T>
void bind_equality(nb::class_<T>& type) {
  type.def(
      "__eq__",
      [](const T& self, nb::handle other) -> nb::object {
        if (!nb::isinstance<T>(other)) return nb::not_implemented();
        return nb::bool_(self == nb::cast<const T&>(other));
      },
      nb::arg("other").none(), nb::sig("def __eq__(self, other: object, /) -> bool"));
}

void bind_hardware(nb::module_& module) {
  nb::class_<Hardware> type(
      module, "Hardware",
      "A machine that is not here. A Mesh with this backend can be planned for, but runs nothing.\n"
      "Rates are per device and second, and in bytes where they are not flops. `intra_host` and\n"
      "`inter_host` are what a device receives from its own host, and from others.");
  bind_equality(type);
  type.def(
          "__init__",
          [](Hardware* self, nb::handle flops, nb::handle memory_bandwidth,
             nb::handle devices_per_host, nb::handle intra_host, nb::handle inter_host) {
            const Hardware hardware{
                to_rate("flops", flops), to_rate("memory_bandwidth", memory_bandwidth),
                to_integer<int>("Hardware", "devices_per_host", devices_per_host),
                to_rate("intra_host", intra_host), to_rate("inter_host", inter_host)};
            check_hardware(hardware);
            new (self) Hardware(hardware);
          },
          nb::arg("flops"), nb::arg("memory_bandwidth"), nb::arg("devices_per_host"),
          nb::arg("intra_host"), nb::arg("inter_host"),
          nb::sig("def __init__(self, flops: float, memory_bandwidth: float, devices_per_host: "
                  "int, intra_host: float, inter_host: float) -> None"))
      .def_static(
          "named",
          [](nb::handle name) {
            std::string text;
            if (!nb::try_cast(name, text)) {
              fail<ShardingError>(R"(Hardware: {} is no name. Give a str, such as "h100".)",
                                  shown(name));
            }
            return Hardware::named(text);
          },
          nb::arg("name").none(), nb::sig("def named(name: str) -> Hardware"),
          "Hosts of eight NVIDIA GPUs: a100, a100-40gb, h100, h200 or b200. Programs for them are\n"
          "those that the CUDA plugin would get, and each dtype has its own rate.")
      .def_prop_ro(
          "name",
          [](const Hardware& self) {
            return self.name.empty() ? std::nullopt : std::optional(self.name);
          },
          "What `named` was given, or None for plain rates.")
      .def_prop_ro(
          "memory",
          [](const Hardware& self) {
            return self.name.empty() ? std::nullopt : std::optional(self.memory);
          },
          "The bytes that a program may use on one device, or None for plain rates.")
      .def_ro("flops", &Hardware::flops)
      .def_ro("memory_bandwidth", &Hardware::memory_bandwidth)
      .def_ro("devices_per_host", &Hardware::devices_per_host)
      .def_ro("intra_host", &Hardware::intra_host)
      .def_ro("inter_host", &Hardware::inter_host)
      .def("__hash__", [](const Hardware& self) { return nb::hash(nb::cast(self.to_string())); })
      .def("__repr__", &Hardware::to_string)
      .def("__reduce__", [](const Hardware& self) -> nb::typed<nb::tuple, nb::any, nb::ellipsis> {
        if (!self.name.empty()) {
          // Pickle cannot name a static method of an extension, but it can name a call of one.
          const nb::object caller = nb::module_::import_("operator").attr("methodcaller");
          return nb::make_tuple(caller("named", self.name), nb::make_tuple(nb::type<Hardware>()));
        }
        return nb::make_tuple(
            nb::type<Hardware>(),
            nb::make_tuple(self.flops, self.memory_bandwidth, self.devices_per_host,
                           self.intra_host, self.inter_host));
      });
}

void bind_mesh(nb::module_& module) {
  nb::class_<Mesh> type(module, "Mesh",
                        "A grid of devices with ordered, named axes. It starts no thread and "
                        "allocates nothing. `devices` are ids in row-major order. With `stages`, "
                        "the name of an axis, it is a pipeline: each tensor lives on one stage.");
  bind_equality(type);
  type.def(
          "__init__",
          [](Mesh* self, nb::handle shape, nb::handle devices, nb::handle backend,
             nb::handle stages) {
            const Mesh mesh = make_mesh(shape, devices, backend);
            new (self) Mesh(stages.is_none() ? mesh : mesh.with_stages(to_name("Mesh", stages)));
          },
          nb::arg("shape"), nb::arg("devices") = nb::none(), nb::arg("backend") = nb::none(),
          nb::arg("stages") = nb::none(),
          nb::sig(
              "def __init__(self, shape: collections.abc.Mapping[str, int], "
              "devices: collections.abc.Iterable[int] | None = None, "
              "backend: Hardware | PjrtBackend | None = None, stages: str | None = None) -> None"))
      .def_prop_ro("stages", stages_of, "The axis along which a pipeline's stages lie, or None.")
      .def_prop_ro("stage", &Mesh::stage, "For one stage of a pipeline, its index. Otherwise None.")
      .def_prop_ro(
          "all_stages", [](const Mesh& self) { return self.all_stages(); },
          "The pipeline that this mesh is one stage of, or else the mesh itself.")
      .def_prop_ro("backend", backend_of,
                   nb::for_getter(nb::sig("def backend(self, /) -> Hardware | PjrtBackend | None")),
                   "The Hardware that it is planned for, the plugin that it runs on, or None.")
      .def_prop_ro("shape", shape_of, "The size of each axis, by name.")
      .def_prop_ro("size", &Mesh::size, "The number of devices.")
      .def_prop_ro(
          "devices", [](const Mesh& self) -> IntTuple { return to_tuple(self.devices()); },
          "Their ids, row-major.")
      .def(
          "coordinates",
          [](const Mesh& self) {
            std::vector<IntTuple> all;
            for (const auto& coordinate : self.coordinates())
              all.emplace_back(to_tuple(coordinate));
            return all;
          },
          "The place of each device, row-major.")
      .def("submesh", submesh, nb::sig("def submesh(self, /, **axes: slice) -> Mesh"),
           "The same axes over fewer devices. Axes that are not named stay whole.")
      .def(
          "reshape",
          [](const Mesh& self, nb::handle shape) {
            return self.reshape(to_axes("reshape", shape));
          },
          nb::arg("shape"),
          nb::sig("def reshape(self, shape: collections.abc.Mapping[str, int]) -> Mesh"),
          "The same devices, in the same order, under other axes.")
      .def("__hash__", [](const Mesh& self) { return static_cast<Py_hash_t>(self.hash()); })
      .def("__repr__", &Mesh::to_string)
      .def("__reduce__", [](const Mesh& self) -> nb::typed<nb::tuple, nb::any, nb::ellipsis> {
        if (const std::optional<int> stage = self.stage()) {
          nb::dict range;
          range[nb::cast(self.stages())] = nb::slice(*stage, *stage + 1);
          const nb::object caller = nb::module_::import_("operator").attr("methodcaller");
          return nb::make_tuple(caller("submesh", **range),
                                nb::make_tuple(Mesh(self.all_stages())));
        }
        return nb::make_tuple(nb::type<Mesh>(), nb::make_tuple(shape_of(self), self.devices(),
                                                               backend_of(self), stages_of(self)));
      });
}

void bind_split(nb::module_& module) {
  nb::class_<Split> type(
      module, "Split",
      "A spec entry that splits a dimension over `axes` into exactly `sizes`, or "
      "in proportion to `weights`.");
  bind_equality(type);
  type.def(
          "__init__",
          [](Split* self, nb::handle axes, nb::handle sizes, nb::handle weights) {
            new (self) Split(make_split(axes, sizes, weights));
          },
          nb::arg("axes").none(), nb::arg("sizes") = nb::none(), nb::arg("weights") = nb::none(),
          nb::sig("def __init__(self, axes: str | collections.abc.Sequence[str], "
                  "sizes: collections.abc.Iterable[int] | None = None, "
                  "weights: collections.abc.Iterable[float] | None = None) -> None"))
      .def("__hash__", [](const Split& self) { return nb::hash(to_tuple(self.axes)); })
      .def("__repr__", describe)
      .def(
          "__reduce__",
          [](const Split& self) -> nb::object {
            if (self.any) return nb::str("ANY");
            return nb::make_tuple(nb::type<Split>(),
                                  nb::make_tuple(self.axes, self.sizes, self.weights));
          },
          nb::sig("def __reduce__(self) -> str | tuple[typing.Any, ...]"));
  any_entry = nb::cast(Split{.any = true}).release();
  module.attr("ANY") = any_entry;
}

void bind_sharding(nb::module_& module) {
  nb::class_<Sharding> type(
      module, "Sharding",
      "A spec, resolved against a mesh and a shape. It compares by value, and "
      "may be passed wherever `mesh, spec` is.");
  bind_equality(type);
  type.def(
          "__init__",
          [](Sharding* self, const Mesh& mesh, nb::handle spec, const Shape& shape) {
            new (self) Sharding(mesh, to_spec("Sharding", spec), shape);
          },
          nb::arg("mesh"), nb::arg("spec").none(), nb::arg("shape"))
      .def_prop_ro("mesh", [](const Sharding& self) { return self.mesh(); })
      .def_prop_ro(
          "spec",
          [](const Sharding& self) {
            nb::list entries;
            for (const Split& split : self.spec()) entries.append(axes_of(split));
            return nb::tuple(entries);
          },
          nb::for_getter(
              nb::sig("def spec(self, /) -> tuple[str | tuple[str, ...] | Split | None, ...]")),
          "For each dimension: None, an axis name, a tuple of names, or ANY.")
      .def("sizes", &Sharding::sizes, nb::arg("dim"), "The length of each part of a dimension.")
      .def("__hash__", [](const Sharding& self) { return static_cast<Py_hash_t>(self.hash()); })
      .def("__repr__", &Sharding::to_string)
      .def("__reduce__", [](const Sharding& self) -> nb::typed<nb::tuple, nb::any, nb::ellipsis> {
        nb::list entries;
        for (const Split& split : self.spec()) {
          entries.append(split.any ? nb::borrow(any_entry) : nb::cast(Split(split)));
        }
        return nb::make_tuple(nb::type<Sharding>(),
                              nb::make_tuple(Mesh(self.mesh()), entries, self.shape()));
      });
}

}  // namespace

nb::object axes_of(const Split& split) {
  if (split.any) return nb::borrow(any_entry);
  if (split.axes.empty()) return nb::none();
  return split.axes.size() == 1 ? nb::cast(split.axes.front()) : nb::object(to_tuple(split.axes));
}

Spec to_spec(const char* op, nb::handle spec) {
  if (!is_list_or_tuple(spec)) {
    fail<ShardingError>(
        R"({}: the spec is {}. Give a tuple with one entry per dimension, as in ("x", None), or () )"
        "for replicated.",
        op, shown(spec));
  }
  Spec entries;
  for (nb::handle entry : spec) {
    entries.push_back(nb::isinstance<Split>(entry) ? nb::cast<Split>(entry)
                                                   : Split{.axes = to_names(op, entry)});
  }
  return entries;
}

void bind_meshes(nb::module_& module) {
  bind_hardware(module);
  bind_mesh(module);
  bind_split(module);
  bind_sharding(module);
}

}  // namespace shardwise::python
