#include "mesh/plugin.h"

#include <algorithm>

#include "base/error.h"

namespace shardwise {

void check_plugin_has(const PjrtBackend& plugin, const std::vector<int>& devices) {
  const int last = *std::max_element(devices.begin(), devices.end());
  const PjrtBackend::Impl& about = *plugin.impl();
  if (last < about.device_count) return;
  fail<ShardingError>(
      "Mesh: there is no device {}, for {} has only {} devices. Use a smaller mesh, {}.", last,
      plugin.to_string(), about.device_count,
      about.options.contains("cpu_device_count") ? "or raise that option"
                                                 : "or a Hardware backend to plan for this one");
}

}  // namespace shardwise
