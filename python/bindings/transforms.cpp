#include <nanobind/stl/function.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "gil.h"
#include "tensor/record.h"
#include "tensor/trace.h"

namespace shardwise::python {

void bind_transforms(nb::module_& module) {
  using Tensors = std::vector<Tensor>;

  nb::class_<Trace>(module, "Trace", "What a function did to arguments of one signature.")
      .def(nb::init<const TensorFunction&, const Tensors&>(), nb::arg("f"), nb::arg("arguments"))
      .def("run", &Trace::run, nb::arg("arguments"), nb::call_guard<WithoutGil>());
  module.def(
      "signature_of",
      [](const Tensors& arguments) -> std::optional<nb::bytes> {
        if (must_inline(arguments)) return std::nullopt;
        const Digest digest = signature_of(arguments);
        return nb::bytes(&digest, sizeof digest);
      },
      nb::arg("arguments"),
      "What tells traces apart, or None if the call is part of an enclosing jit or grad.");
  module.def("weak_scalar", weak_scalar, nb::arg("exact"),
             "A float64 scalar as a tensor that combines with others as a Python float does.");
  module.def(
      "gradients",
      [](const TensorFunction& f, const Tensors& arguments) { return grad(f)(arguments); },
      nb::arg("f"), nb::arg("arguments"), "Of the first result of `f`, by each argument.");
}

}  // namespace shardwise::python
