#include "shardwise/processes.h"

#include "base/job.h"
#include "bindings.h"
#include "gil.h"
#include "runtime/peers.h"

namespace shardwise::python {

void bind_processes(nb::module_& module) {
  const auto without_gil = nb::call_guard<WithoutGil>();
  module.def("process_index", process_index,
             "This process's number in its job, from 0. Device d lives in process d % count.");
  module.def("process_count", process_count,
             "How many processes mpirun or srun started; 1 with no launcher.");
  module.def("barrier", barrier, without_gil, "Returns once every process has called it.");
  module.attr("JOB_MEMBER_VARIABLE") = kJobMemberVariable;
  module.def("end_job", [] { end_job(""); });
}

}  // namespace shardwise::python
