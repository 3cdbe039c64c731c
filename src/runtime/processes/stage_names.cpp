#include "runtime/processes/stage_names.h"

#include <fmt/format.h>

#include <mutex>

#include "base/lists.h"
#include "mesh/residence.h"
#include "mesh/stages.h"

namespace shardwise {
namespace {

struct Latest {
  std::mutex mutex;
  std::optional<Mesh> pipeline;
};

Latest& latest() {
  static auto& instance = *new Latest;  // outlives threads at exit
  return instance;
}

}  // namespace

void name_stages_of(const Mesh& pipeline) {
  if (pipeline.backend()) return;  // its devices are in no process
  const std::lock_guard lock(latest().mutex);
  latest().pipeline = pipeline;
}

std::string stages_note(int process) {
  const std::lock_guard lock(latest().mutex);
  const std::optional<Mesh>& pipeline = latest().pipeline;
  std::vector<int> stages;
  for (int stage = 0; pipeline && stage < stage_count(*pipeline); ++stage) {
    if (contains(processes_of(stage_of(*pipeline, stage)), process)) stages.push_back(stage);
  }
  if (stages.empty()) return {};
  return fmt::format(" (stage{} {})", stages.size() == 1 ? "" : "s", fmt::join(stages, ", "));
}

}  // namespace shardwise
