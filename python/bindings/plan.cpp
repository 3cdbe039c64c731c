#include "shardwise/plan.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "base/shape.h"
#include "bindings.h"
#include "mesh/gpu_model.h"
#include "meshes.h"
#include "shardwise/transforms.h"
#include "transforms/model_flops.h"
#include "transforms/readable.h"

namespace shardwise::python {
namespace {

std::string to_html(const Plan& plan, const std::string& title, const std::string& description,
                    std::optional<int64_t> memory_limit,
                    const std::vector<std::array<std::string, 3>>& figures,
                    const std::vector<std::pair<std::string, int64_t>>& memory_parts) {
  PlanNotes notes{title, description, memory_limit};
  for (const auto& [name, value, note] : figures) notes.figures.push_back({name, value, note});
  for (const auto& [name, bytes] : memory_parts) notes.memory_parts.push_back({name, bytes});
  return plan.to_html(notes);
}

std::optional<double> data_sheet_flops(const Hardware& hardware) {
  const GpuModel* gpu = gpu_named(hardware.name);
  return gpu != nullptr ? std::optional(gpu->half_flops) : std::nullopt;
}

}  // namespace

void bind_plan(nb::module_& module) {
  using Names = nb::typed<nb::tuple, nb::str, nb::ellipsis>;
  nb::class_<Collective>(module, "Collective", "One exchange between devices.")
      .def_ro("kind", &Collective::kind,
              "all_reduce, reduce_scatter, all_gather, all_to_all, permute or exchange.")
      .def_prop_ro(
          "axes", [](const Collective& self) -> Names { return to_tuple(self.axes); },
          "The mesh axes along which data moves.")
      .def_ro("bytes", &Collective::bytes,
              "What devices receive, over the whole mesh and all trips of its loops.")
      .def_ro("source", &Collective::source, "The `file:line` that needs it.")
      .def_ro("reason", &Collective::reason, "Why it is needed, as free text.")
      .def("__repr__", [](const Collective& self) {
        return nb::str("Collective(kind={!r}, axes={!r}, bytes={}, source={!r}, reason={!r})")
            .format(self.kind, to_tuple(self.axes), self.bytes, self.source, self.reason);
      });

  const nb::call_guard<nb::gil_scoped_release> unlocked;
  nb::class_<Plan>(module, "Plan", "What `shardwise.Plan` wraps: the same over flat lists.")
      .def("peak_bytes", &Plan::peak_bytes)
      .def("flops", &Plan::flops, unlocked)
      .def("recomputed_flops", &Plan::recomputed_flops)
      .def("microbatches", &Plan::microbatches)
      .def("schedule", &Plan::schedule)
      .def("stage_peak_bytes", &Plan::stage_peak_bytes, unlocked)
      .def("idle_share", &Plan::idle_share, unlocked)
      .def("bytes_exchanged", &Plan::bytes_exchanged, unlocked)
      .def("estimated_seconds", &Plan::estimated_seconds, unlocked)
      .def("collectives", &Plan::collectives, nb::rv_policy::copy, unlocked)
      .def("input_shardings", &Plan::input_shardings)
      .def("output_shardings", &Plan::output_shardings)
      .def("to_string", &Plan::to_string, unlocked)
      .def("to_json", &Plan::to_json, unlocked)
      .def(
          "to_html", [](const Plan& self) { return self.to_html(); }, unlocked)
      .def("to_html_with_notes", to_html, nb::arg("title"), nb::arg("description"),
           nb::arg("memory_limit"), nb::arg("figures"), nb::arg("memory_parts"), unlocked);

  module.def("model_flops", model_flops, nb::arg("results"), nb::arg("trained"), nb::arg("start"));
  module.def("has_value", has_value);
  module.def("counts_up", counts_up);
  module.def("is_stored", is_stored);
  module.def("off_planning_mesh", off_planning_mesh);
  module.def("data_sheet_flops", data_sheet_flops, "A named GPU's dense bfloat16 peak.");

  module.def("parse_byte_count", [](const std::string& text) { return ByteCount(text).bytes(); });
  module.def("format_byte_count", bytes_to_string);
}

}  // namespace shardwise::python
