#include "mesh/residence.h"

#include <algorithm>
#include <set>
#include <utility>

#include "base/job.h"

namespace shardwise {
namespace {

std::vector<int> devices_by_process(const Mesh& mesh) {
  std::vector<int> counts(process_count(), is_everywhere(mesh) ? 1 : 0);
  if (is_everywhere(mesh)) return counts;
  for (int device : mesh.devices()) ++counts[process_of(device)];
  return counts;
}

}  // namespace

bool is_everywhere(const Mesh& mesh) { return mesh == Mesh(); }

bool is_local(const Mesh& mesh, int position) {
  return process_of(mesh.devices()[position]) == process_index() || is_everywhere(mesh);
}

std::vector<int> local_positions(const Mesh& mesh) {
  std::vector<int> positions;
  for (int position = 0; position < mesh.size(); ++position) {
    if (is_local(mesh, position)) positions.push_back(position);
  }
  return positions;
}

int most_local_devices(const Mesh& mesh) {
  const std::vector<int> counts = devices_by_process(mesh);
  return *std::max_element(counts.begin(), counts.end());
}

std::vector<int> processes_of(const Mesh& mesh) {
  const std::vector<int> counts = devices_by_process(mesh);
  std::vector<int> processes;
  for (int process = 0; process < process_count(); ++process) {
    if (counts[process] > 0) processes.push_back(process);
  }
  return processes;
}

std::vector<int> partners_on(const Mesh& mesh) {
  if (!is_in_job() || is_everywhere(mesh)) return {};
  std::vector<int> processes = processes_of(mesh);
  if (processes.size() == 1 || !contains(processes, process_index())) processes.clear();
  return processes;
}

bool is_whole_in_every_process(const Layout& layout, const Shape& shape) {
  if (!is_in_job() || is_everywhere(layout.mesh)) return true;
  const std::vector<int> axes = axes_in(layout.axis_set());
  std::set<std::pair<int, int64_t>> seen;  // processes and their distinct boxes
  std::vector<int64_t> held(process_count(), -1);
  for (int position = 0; position < layout.mesh.size(); ++position) {
    const int process = process_of(layout.mesh.devices()[position]);
    if (!seen.emplace(process, part_at(layout.mesh, axes, position)).second) continue;
    held[process] = std::max<int64_t>(held[process], 0) + layout.element_count(position);
  }
  return std::count(held.begin(), held.end(), element_count(shape)) == process_count();
}

}  // namespace shardwise
