#include "bindings.h"

namespace shardwise::python {

void bind_solver(nb::module_& /*module*/) {}

}  // namespace shardwise::python
