#include "bindings.h"

namespace shardwise::python {

void bind_torch(nb::module_& /*module*/) {}

}  // namespace shardwise::python
