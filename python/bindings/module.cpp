#include <unistd.h>

#include <cstring>

#include "bindings.h"
#include "runtime/interrupt.h"
#include "shardwise/error.h"
#include "shardwise/metrics.h"
#include "shardwise/plan.h"
#include "trees.h"

namespace shardwise::python {
namespace {

const char* class_name_of(const Error& error) {
  if (dynamic_cast<const ShapeError*>(&error)) return "ShapeError";
  if (dynamic_cast<const DTypeError*>(&error)) return "DTypeError";
  if (dynamic_cast<const IndexError*>(&error)) return "IndexError";
  if (dynamic_cast<const ShardingError*>(&error)) return "ShardingError";
  if (dynamic_cast<const StateError*>(&error)) return "StateError";
  if (dynamic_cast<const MemoryLimitError*>(&error)) return "MemoryLimitError";
  if (dynamic_cast<const FormatError*>(&error)) return "FormatError";
  if (dynamic_cast<const PeerError*>(&error)) return "PeerError";
  return "Error";
}

// The exception classes are defined in Python, where they can have two bases.
void translate_error(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object type = nb::module_::import_("shardwise._errors").attr(class_name_of(error));
    // A message may quote bytes from a damaged file.
    const nb::object message = nb::steal(PyUnicode_DecodeUTF8(
        error.what(), static_cast<Py_ssize_t>(std::strlen(error.what())), "backslashreplace"));
    if (!message.is_valid()) return;
    const nb::object raised = type(message);
    const auto* too_large = dynamic_cast<const MemoryLimitError*>(&error);
    if (too_large != nullptr && too_large->plan() != nullptr) {
      const nb::object plan = nb::cast(*too_large->plan(), nb::rv_policy::copy);
      raised.attr("plan") = nb::module_::import_("shardwise._plan").attr("Plan")(plan);
    }
    PyErr_SetObject(type.ptr(), raised.ptr());
  }
}

void check_signals() {
  if (gettid() != getpid()) return;  // Python runs handlers on its main thread alone
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

nb::typed<nb::dict, nb::str, int64_t> metrics_by_name() {
  const Metrics now = metrics();
  nb::dict counts;
  counts["compiles"] = now.compiles;
  counts["executions"] = now.executions;
  counts["uploads"] = now.uploads;
  counts["bytes_uploaded"] = now.bytes_uploaded;
  counts["bytes_downloaded"] = now.bytes_downloaded;
  counts["bytes_exchanged"] = now.bytes_exchanged;
  counts["allocations"] = now.allocations;
  counts["bytes_allocated"] = now.bytes_allocated;
  counts["plugin_compiles"] = now.plugin_compiles;
  counts["live_bytes"] = now.live_bytes;
  counts["peak_bytes"] = now.peak_bytes;
  return counts;
}

void bind_process(nb::module_& module) {
  // Tensors in a user's globals are alive at exit, which is no leak.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_error);
  set_interrupt_check(check_signals);

  module.def("metrics", metrics_by_name, "Counters for this process, since `reset_metrics`.");
  module.def("reset_metrics", reset_metrics, "Zeroes the counters of `metrics`.");
  module.def("device_count", device_count,
             "How many devices the hardware suggests. Any mesh runs, whatever this says.");
}

}  // namespace
}  // namespace shardwise::python

// The macro takes the module by value.
NB_MODULE(_core, module) {  // NOLINT(performance-unnecessary-value-param)
  using namespace shardwise::python;
  bind_process(module);
  bind_sources(module);
  bind_pjrt(module);
  bind_meshes(module);
  bind_model_layouts(module);
  bind_plan(module);
  auto tensor = bind_tensor(module);
  bind_arrays(module);
  bind_annotations(module);
  bind_trees(module);
  bind_jit(module);
  bind_transforms(module);
  bind_loops(module);
  bind_vmap_and_vjp(module);
  bind_ops(module, tensor);
  bind_manual(module);
  bind_files(module);
  bind_processes(module);
  bind_solver(module);
  bind_stablehlo(module);
  bind_torch(module);
  bind_torch_replay(module);
}
