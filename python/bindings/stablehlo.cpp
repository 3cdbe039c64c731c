#include "bindings.h"

namespace shardwise::python {

void bind_stablehlo(nb::module_& /*module*/) {}

}  // namespace shardwise::python
