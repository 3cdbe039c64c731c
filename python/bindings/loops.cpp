#include "shardwise/loops.h"

#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include "bindings.h"
#include "shardwise/experts.h"

namespace shardwise::python {

void bind_loops(nb::module_& module) {
  using Tensors = std::vector<Tensor>;
  using Pair = std::pair<Tensors, Tensors>;

  module.def(
      "scan",
      [](const std::function<Pair(const Tensors&, const Tensors&)>& body, const Tensors& carry,
         const Tensors& xs, std::optional<int64_t> length) {
        const auto step = [&](const Tensors& given, const Tensors& rows) {
          Pair next = body(given, rows);
          return Scanned{std::move(next.first), std::move(next.second)};
        };
        Scanned result = scan(step, carry, xs, length);
        return Pair(std::move(result.carry), std::move(result.ys));
      },
      nb::arg("body"), nb::arg("carry"), nb::arg("xs"), nb::arg("length").none(),
      "The last carry and the stacked ys.");
  module.def("while_loop", while_loop, nb::arg("condition"), nb::arg("body"), nb::arg("carry"),
             "The first carry for which `condition` is false.");
  module.def("cond", cond, nb::arg("predicate"), nb::arg("if_true"), nb::arg("if_false"),
             nb::arg("operands"), "What the branch that `predicate` picks returns.");
  module.def("experts", nn::experts, nb::arg("f"), nb::arg("params"), nb::arg("x"),
             nb::arg("chosen"), nb::arg("weights"), "The weighted sum of the chosen experts.");
  module.def(
      "rematerialized",
      [](const std::function<Tensors()>& f) {
        return remat([&](const Tensors&) { return f(); })({});
      },
      nb::arg("f"), "What `f` returns, to be computed again in the backward pass.");
}

}  // namespace shardwise::python
