#include "bindings.h"

namespace shardwise::python {

void bind_pjrt(nb::module_& /*module*/) {}

}  // namespace shardwise::python
