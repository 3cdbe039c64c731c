#include "program/held.h"

#include <algorithm>
#include <utility>

namespace shardwise {

DeviceBytes::DeviceBytes(Mesh mesh, const HeldTensors& held) : mesh_(std::move(mesh)) {
  for (const HeldTensor& tensor : held) add(tensor.type.dtype, tensor.layout);
}

void DeviceBytes::change(DType dtype, const Layout& layout, int sign) {
  if (!share_backend(layout.mesh, mesh_)) return;
  for (int position = 0; position < layout.mesh.size(); ++position) {
    bytes_[layout.mesh.devices()[position]] +=
        __int128{layout.element_count(position)} * size_of(dtype) * sign;
  }
}

void DeviceBytes::add_peak_of(const Program& program) {
  std::vector<int64_t> peaks;
  peaks.reserve(program.classes.size());
  for (const DeviceClass& devices : program.classes) peaks.push_back(peak_bytes(program, devices));
  for (int position = 0; position < program.mesh.size(); ++position) {
    bytes_[program.mesh.devices()[position]] += peaks[program.class_of[position]];
  }
}

int64_t DeviceBytes::on(int device) const {
  const auto found = bytes_.find(device);
  return found == bytes_.end() ? 0
                               : static_cast<int64_t>(std::min<__int128>(found->second, INT64_MAX));
}

int DeviceBytes::fullest() const {
  int best = mesh_.devices().front();
  const auto consider = [&](int device) { best = on(device) > on(best) ? device : best; };
  for (const int device : mesh_.devices()) consider(device);
  for (const auto& entry : bytes_) consider(entry.first);
  return best;
}

bool share_backend(const Mesh& a, const Mesh& b) {
  return a.plugin() == b.plugin() && a.backend() == b.backend();
}

int64_t peak_bytes(const Program& program, const HeldTensors& held) {
  if (held.empty()) return peak_bytes(program);
  DeviceBytes bytes(program.mesh, held);
  bytes.add_peak_of(program);
  return bytes.most();
}

}  // namespace shardwise
