#include "runtime/backend.h"

#include "base/error.h"

namespace shardwise {

std::unique_ptr<Send> Backend::send(std::vector<ArrayPtr> /*sources*/,
                                    const std::vector<Layout>& /*layouts*/,
                                    const StageLabel& /*label*/) {
  fail<StateError>("this backend cannot run a pipeline.");
}

}  // namespace shardwise
