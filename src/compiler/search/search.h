#pragma once

#include "compiler/compile.h"

namespace shardwise::compiler {

// The fastest Program that was found within the request's memory limit, over all layouts that its
// annotations allow. If none fits, the leanest of a few that do not depend on the limit: so its
// peak is a limit that this function meets.
//
// The solver proposes, and the exact Program decides. The solver's costs add up, and so know
// neither how much of an exchange the schedule hides nor the gaps in the arena: it is asked under
// several assumptions, and each answer is compiled and timed as a Plan would be.
Program search(const Request& request, const Target& target);

}  // namespace shardwise::compiler
