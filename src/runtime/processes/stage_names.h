#pragma once

#include <string>

#include "shardwise/mesh.h"

namespace shardwise {

// From now on, errors that name a process also name its stages in this pipeline.
void name_stages_of(const Mesh& pipeline);

// " (stage 2)" or " (stages 0, 1)". It is empty if the process has none in the latest pipeline.
std::string stages_note(int process);

}  // namespace shardwise
