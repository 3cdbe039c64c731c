#include "base/job.h"

namespace shardwise {

int process_index() { return 0; }
int process_count() { return 1; }

}  // namespace shardwise
