#include <nanobind/stl/function.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/error.h"
#include "bindings.h"
#include "gil.h"
#include "ir/batch.h"
#include "tensor/marked_steps.h"
#include "transforms/jit/trace_cache.h"
#include "trees.h"

namespace shardwise::python {
namespace {

using namespace nb::literals;
using Tensors = std::vector<Tensor>;

std::optional<int64_t> to_memory_limit(nb::handle limit) {
  if (limit.is_none()) return std::nullopt;
  if (PyBool_Check(limit.ptr()) ||
      !(PyNumber_Check(limit.ptr()) || nb::isinstance<nb::str>(limit))) {
    fail<DTypeError>(R"(memory_limit: got a {}. Give a number of bytes, or text such as "16GiB".)",
                     nb::inst_name(limit).c_str());
  }
  int64_t bytes = 0;
  if (PyIndex_Check(limit.ptr()) && nb::try_cast(limit, bytes)) return ByteCount(bytes).bytes();
  const nb::bytes text(nb::str(limit).attr("encode")("ascii", "replace"));
  return ByteCount(std::string_view(text.c_str(), text.size())).bytes();
}

std::optional<Schedule> to_schedule(nb::handle name) {
  if (name.is_none()) return std::nullopt;
  const nb::bytes text(nb::str(name).attr("encode")("utf-8", "backslashreplace"));
  return schedule_named(std::string_view(text.c_str(), text.size()));
}

std::optional<int64_t> to_microbatches(nb::handle count) {
  if (count.is_none()) return std::nullopt;
  int64_t number = 0;
  if (!PyBool_Check(count.ptr()) && PyIndex_Check(count.ptr()) && nb::try_cast(count, number)) {
    return Microbatches(number).count();
  }
  if (!nb::isinstance<nb::str>(count) && !PyLong_CheckExact(count.ptr())) {
    fail<DTypeError>(R"(microbatches: got a {}. Give a whole number from 1, or "auto".)",
                     nb::inst_name(count).c_str());
  }
  const nb::bytes text(nb::str(count).attr("encode")("ascii", "replace"));
  return Microbatches(std::string_view(text.c_str(), text.size()))
      .count()
      .value_or(ir::kFastestCount);
}

std::optional<Mesh> to_auto(nb::handle mesh) {
  if (mesh.is_none()) return std::nullopt;
  if (nb::isinstance<Mesh>(mesh)) return nb::cast<Mesh>(mesh);
  fail<DTypeError>(R"(jit: `auto` is a {}. Give the mesh to search on, such as Mesh({{"x": 4}}).)",
                   nb::inst_name(mesh).c_str());
}

// The warning points at the user's call, which is the frame above that of the Python `Jitted`.
void warn(const std::string& text) {
  if (PyErr_WarnEx(PyExc_UserWarning, text.c_str(), 2) != 0) throw nb::python_error();
}

// The cache is called with the GIL, so its keys are used and freed with it too.
struct PythonKey final : TraceCache::Key {
  static const PythonKey& of(const Key& key) { return static_cast<const PythonKey&>(key); }

  // Hashing and comparing may run Python code, which may fail or let go of the GIL.
  static Py_ssize_t checked(const auto& call) {
    const Py_ssize_t result = call_or_sleep(call);
    if (result == -1) throw nb::python_error();
    return result;
  }
  uint64_t hash() const override {
    return checked([&] { return PyObject_Hash(value.ptr()); });
  }
  bool equals(const Key& other) const override {
    return checked([&] {
             return PyObject_RichCompareBool(value.ptr(), of(other).value.ptr(), Py_EQ);
           }) == 1;
  }

  nb::object value;
  nb::object traced;  // what Python keeps with the trace

  // The structures of the arguments and the result, which `traced` keeps alive. They are null
  // unless all their leaves are tensors, and there are no keywords.
  nb::handle arguments;
  nb::handle result;
};

template <auto kFind>
nb::any find_traced(TraceCache& cache, const Tensors& tensors, nb::handle value,
                    nb::handle make_traced) {
  const auto key = std::make_shared<PythonKey>();
  key->value = nb::borrow(value);
  const TraceCache::Entry entry = (cache.*kFind)(tensors, key, [&] {
    key->traced = make_traced();
    if (nb::cast<bool>(key->traced.attr("has_only_tensors"))) {
      key->arguments = key->traced.attr("structure");
      key->result = key->traced.attr("result");
    }
    return TraceCache::Traced{
        nb::cast<std::shared_ptr<Trace>>(key->traced.attr("trace")),
        nb::cast<std::vector<TraceCache::Argument>>(key->traced.attr("arguments"))};
  });
  const nb::handle traced(entry.trace ? PythonKey::of(*entry.key).traced.ptr() : Py_None);
  return nb::borrow<nb::any>(traced);
}

// The usual call, with no Python in it: plain trees of tensors go in and come out, and the function
// has been traced for them. A limit is left to Python, which completes the plan of a refusal.
nb::any call_again(const TraceCache& cache, nb::handle arguments) {
  nb::any declined = nb::borrow<nb::any>(Py_NotImplemented);
  if (cache.context()->fitting.memory_limit) return declined;
  Tensors tensors;
  if (!gather_tensors(arguments, tensors)) return declined;
  const TraceCache::Entry entry = cache.find(tensors, [&](const TraceCache::Entry& known) {
    const nb::handle structure = PythonKey::of(*known.key).arguments;
    return structure.is_valid() && has_structure(arguments, structure);
  });
  if (!entry.trace) return declined;
  Tensors results = [&] {
    const WithoutGil unlocked;
    return entry.trace->run(tensors);
  }();
  return nb::borrow<nb::any>(
      unflatten_tensors(PythonKey::of(*entry.key).result, std::move(results)));
}

// A static argument may refer to the jitted function, as the `self` of a method does. The garbage
// collector must see the keys to find that cycle, which it breaks at the function's `__dict__`.
int traverse_keys(PyObject* self, visitproc visit, void* arg) {
  Py_VISIT(Py_TYPE(self));
  if (!nb::inst_ready(self)) return 0;
  const auto entries = nb::inst_ptr<TraceCache>(self)->entries();
  for (const TraceCache::Entry& entry : *entries) {
    Py_VISIT(PythonKey::of(*entry.key).value.ptr());
    Py_VISIT(PythonKey::of(*entry.key).traced.ptr());
  }
  return 0;
}

void bind_trace_cache(nb::module_& module) {
  nb::class_<TraceCache::Argument>(module, "JitArgument", "What tells why a call is traced again.")
      .def(nb::init<std::string, size_t, int64_t>(), "name"_a, "tensor_count"_a, "static_hash"_a)
      .def_ro("name", &TraceCache::Argument::name);

  static const PyType_Slot slots[] = {{Py_tp_traverse, reinterpret_cast<void*>(traverse_keys)}, {}};
  nb::class_<TraceCache>(module, "TraceCache", nb::type_slots(slots),
                         "The traces of one jitted function.")
      .def(
          "__init__",
          [](TraceCache* self, const std::string& name, nb::handle limit, nb::handle mesh,
             nb::handle microbatches, nb::handle schedule, bool inputs_only, bool may_recompute) {
            new (self) TraceCache(name,
                                  {{to_memory_limit(limit), to_microbatches(microbatches),
                                    may_recompute, to_schedule(schedule)},
                                   to_auto(mesh),
                                   inputs_only},
                                  warn);
          },
          "name"_a, "memory_limit"_a.none(), "auto"_a.none(), "microbatches"_a.none(),
          "schedule"_a.none(), "inputs_only"_a, "may_recompute"_a)
      .def("for_call", find_traced<&TraceCache::for_call>, "tensors"_a, "key"_a, "make_traced"_a,
           "What `make_traced()` returns, now or at an earlier call with an equal key and like\n"
           "tensors. It must have a `trace` and `arguments`. None if the call is to be inlined.")
      .def("call_again", call_again, "arguments"_a,
           "The result of a usual call, or else NotImplemented.")
      .def("for_compile", find_traced<&TraceCache::for_compile>, "tensors"_a, "key"_a,
           "make_traced"_a, "As `for_call`, but a call that is to be inlined is a StateError.");
}

}  // namespace

void bind_jit(nb::module_& module) {
  bind_trace_cache(module);
  module.def("memory_limit_of", to_memory_limit, "limit"_a.none(), "The limit in bytes, or None.");
  module.def("microbatches_of", to_microbatches, "count"_a.none(),
             R"(The count, 0 for "auto", or None.)");
  module.def(
      "check_schedule", [](nb::handle name) { to_schedule(name); }, "name"_a.none());
  module.def(
      "mark_batch",
      [](const Tensor& x, std::optional<int64_t> limit, std::optional<int64_t> count,
         nb::handle schedule) { return mark_batch(x, limit, count, to_schedule(schedule)); },
      "x"_a, "memory_limit"_a.none(), "microbatches"_a.none(), "schedule"_a.none() = nb::none());
  module.def("end_step", end_step, "beside"_a, "wait"_a, nb::call_guard<WithoutGil>());
  module.def("compute_alone", compute_alone, "x"_a, "beside"_a, nb::call_guard<WithoutGil>());
  nb::class_<Staged>(module, "Staged", "A trace, compiled for some arguments.")
      .def_prop_ro("plan", [](const Staged& self) { return self.plan; })
      .def_prop_ro("arguments", [](const Staged& self) { return self.arguments; })
      .def_prop_ro("results", [](const Staged& self) { return self.results; });

  const nb::call_guard<WithoutGil> unlocked;
  nb::class_<Trace>(module, "Trace", "What a function did to arguments of one signature.")
      .def(
          "__init__",
          [](Trace* self, const TensorFunction& f, const Tensors& arguments,
             const std::vector<int>& donors, const std::vector<int>& batch,
             std::vector<std::string> names, const TraceCache& cache) {
            new (self) Trace(f, arguments, donors, batch, std::move(names), cache.context());
          },
          "f"_a, "arguments"_a, "donors"_a, "batch"_a, "names"_a, "cache"_a)
      .def("name_results", &Trace::name_results, "names"_a)
      .def("run", &Trace::run, "arguments"_a, unlocked)
      .def("stage", &Trace::stage, "arguments"_a, unlocked)
      .def("compile", &Trace::compile, "arguments"_a, unlocked)
      .def("run_staged", &Trace::run_staged, "staged"_a, "arguments"_a, unlocked);
}

}  // namespace shardwise::python
