#include "bindings.h"

namespace shardwise::python {

void bind_processes(nb::module_& /*module*/) {}

}  // namespace shardwise::python
