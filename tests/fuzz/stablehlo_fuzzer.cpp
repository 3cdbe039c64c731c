#include "shardwise/stablehlo.h"
#include "support.h"

void shardwise::fuzz::take(std::string_view input) { from_stablehlo(std::string(input)); }
