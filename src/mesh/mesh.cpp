#include "shardwise/mesh.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/error.h"
#include "base/hash.h"
#include "base/job.h"
#include "mesh/hardware.h"
#include "mesh/plugin.h"

namespace shardwise {
namespace {

constexpr size_t kMaxAxes = 30;
constexpr int kMaxDevices = 1 << 20;

std::string describe(const std::vector<Mesh::Axis>& axes) {
  std::vector<std::string> entries;
  entries.reserve(axes.size());
  for (const Mesh::Axis& axis : axes) {
    entries.push_back(fmt::format("\"{}\": {}", axis.name, axis.size));
  }
  return fmt::format("{{{}}}", fmt::join(entries, ", "));
}

int checked_size(const std::vector<Mesh::Axis>& axes) {
  if (axes.size() > kMaxAxes) {
    fail<ShardingError>("Mesh: there are {} axes. Use at most {}.", axes.size(), kMaxAxes);
  }
  int64_t size = 1;
  for (auto axis = axes.begin(); axis != axes.end(); ++axis) {
    const auto has_its_name = [&](const Mesh::Axis& other) { return other.name == axis->name; };
    if (axis->name.empty() || std::any_of(axes.begin(), axis, has_its_name)) {
      fail<ShardingError>("Mesh: {} has an empty or repeated axis name. Give each axis its own.",
                          describe(axes));
    }
    if (axis->size < 1) {
      fail<ShardingError>("Mesh: axis \"{}\" has size {}. Give each axis a size of 1 or more.",
                          axis->name, axis->size);
    }
    if (axis->size > kMaxDevices / size) {
      fail<ShardingError>("Mesh: {} has more than {} devices. Use smaller axes.", describe(axes),
                          kMaxDevices);
    }
    size *= axis->size;
  }
  return static_cast<int>(size);
}

void check_devices(const std::vector<Mesh::Axis>& axes, int size, std::vector<int> devices) {
  if (devices.size() != size) {
    fail<ShardingError>("Mesh: {} has room for {} devices, but there are {}. Make the two agree.",
                        describe(axes), size, devices.size());
  }
  std::sort(devices.begin(), devices.end());
  if (devices.front() < 0 || devices.back() >= kMaxDevices) {
    fail<ShardingError>("Mesh: there is no device {}. Use ids from 0 to {}.",
                        devices.front() < 0 ? devices.front() : devices.back(), kMaxDevices - 1);
  }
  if (auto twin = std::adjacent_find(devices.begin(), devices.end()); twin != devices.end()) {
    fail<ShardingError>("Mesh: device {} is listed twice. List each device once.", *twin);
  }
}

// The default order has each process's devices side by side, so that the last axis stays inside a
// host. A machine that is only planned for has hosts of its own.
std::vector<int> default_devices(int size, bool is_planned) {
  const int processes = is_planned ? 1 : process_count();
  std::vector<int> devices;
  devices.reserve(size);
  for (int process = 0; process < processes; ++process) {
    for (int device = process; device < size; device += processes) devices.push_back(device);
  }
  return devices;
}

std::vector<int> chosen_devices(const std::vector<Mesh::Axis>& axes,
                                std::optional<std::vector<int>> given, bool is_planned) {
  const int size = checked_size(axes);
  if (!given) return default_devices(size, is_planned);
  check_devices(axes, size, *given);
  return std::move(*given);
}

}  // namespace

struct Mesh::Data {
  std::vector<int> devices;
  std::vector<Axis> axes;
  std::optional<Hardware> backend;
  std::optional<PjrtBackend> plugin;
  std::string stages;
  std::optional<int> stage;
  std::optional<Mesh> pipeline;  // that it is a stage of
  bool is_pipeline = false;
  uint64_t devices_hash = 0;
  uint64_t hash = 0;

  // The backend's text is empty for this machine's cores.
  std::string backend_name() const {
    return backend ? backend->to_string() : plugin ? plugin->to_string() : "";
  }
};

Mesh::Mesh() {
  static const Mesh& single = *new Mesh(std::vector<Axis>{});  // outlives threads at exit
  data_ = single.data_;
}

Mesh::Mesh(std::vector<Axis> axes, std::optional<std::vector<int>> devices,
           const std::optional<Hardware>& backend)
    : Mesh(Data{.devices = chosen_devices(axes, std::move(devices), backend.has_value()),
                .axes = std::move(axes),
                .backend = backend}) {}

Mesh::Mesh(std::vector<Axis> axes, std::optional<std::vector<int>> devices,
           const PjrtBackend& backend)
    : Mesh(Data{.devices = chosen_devices(axes, std::move(devices), false),
                .axes = std::move(axes),
                .plugin = backend}) {}

Mesh::Mesh(Data data) {
  if (data.backend) check_hardware(*data.backend);
  if (data.plugin) check_plugin_has(*data.plugin, data.devices);
  Hasher hasher;
  for (int device : data.devices) hasher.add(device);
  hasher.add(data.backend_name());
  // Each process has its own copy of the mesh with no axes, which is thus not process 0's device 0.
  if (is_in_job() && data.axes.empty() && data.devices.front() == 0) hasher.add("everywhere");
  const auto add_axes = [&] {
    for (const Axis& axis : data.axes) hasher.add(axis.name).add(axis.size);
    if (!data.stages.empty()) hasher.add(data.stages);
  };
  data.is_pipeline = std::ranges::any_of(
      data.axes, [&](const Axis& axis) { return axis.name == data.stages && axis.size > 1; });
  if (data.is_pipeline) add_axes();
  data.devices_hash = hasher.hash();
  add_axes();
  if (data.pipeline) hasher.add(data.pipeline->hash());
  data.hash = hasher.hash();
  data_ = std::make_shared<const Data>(std::move(data));
}

const std::vector<Mesh::Axis>& Mesh::shape() const { return data_->axes; }
int Mesh::size() const { return static_cast<int>(data_->devices.size()); }
const std::vector<int>& Mesh::devices() const { return data_->devices; }
const std::optional<Hardware>& Mesh::backend() const { return data_->backend; }
const std::optional<PjrtBackend>& Mesh::plugin() const { return data_->plugin; }
uint64_t Mesh::hash() const { return data_->hash; }
const std::string& Mesh::stages() const { return data_->stages; }
std::optional<int> Mesh::stage() const { return data_->stage; }
const Mesh& Mesh::all_stages() const { return data_->pipeline ? *data_->pipeline : *this; }

Mesh Mesh::with_stages(const std::string& axis) const {
  if (std::ranges::count(shape(), axis, &Axis::name) == 0) {
    fail<ShardingError>(
        "Mesh: `stages` is \"{}\", but {} has no such axis. Name the axis that the stages lie "
        "along.",
        axis, describe(shape()));
  }
  return Mesh(Data{devices(), shape(), backend(), plugin(), axis});
}

int Mesh::axis_index(const std::string& name) const {
  for (size_t axis = 0; axis < shape().size(); ++axis) {
    if (shape()[axis].name == name) return static_cast<int>(axis);
  }
  fail<ShardingError>("the mesh {} has no axis \"{}\". Use one of its own.", describe(shape()),
                      name);
}

std::vector<int> Mesh::coordinate(int position) const {
  std::vector<int> result(shape().size());
  for (size_t axis = result.size(); axis-- > 0;) {
    result[axis] = static_cast<int>(position % shape()[axis].size);
    position = static_cast<int>(position / shape()[axis].size);
  }
  return result;
}

std::vector<std::vector<int>> Mesh::coordinates() const {
  std::vector<std::vector<int>> result(size());
  for (int position = 0; position < size(); ++position) result[position] = coordinate(position);
  return result;
}

Mesh Mesh::submesh(const std::vector<AxisRange>& ranges) const {
  std::vector<Axis> axes = shape();
  std::vector<int64_t> begins(axes.size());
  for (const AxisRange& range : ranges) {
    const int axis = axis_index(range.name);
    if (range.begin < 0 || range.begin >= range.end || range.end > shape()[axis].size) {
      fail<ShardingError>(
          "submesh: {}:{} is no part of axis \"{}\", of size {}. Give a range inside it that is "
          "not empty.",
          range.begin, range.end, range.name, shape()[axis].size);
    }
    begins[axis] = range.begin;
    axes[axis].size = range.end - range.begin;
  }
  std::vector<int> chosen;
  for (const std::vector<int>& inner : Mesh(axes).coordinates()) {
    int64_t position = 0;
    for (size_t axis = 0; axis < axes.size(); ++axis) {
      position = position * shape()[axis].size + begins[axis] + inner[axis];
    }
    chosen.push_back(devices()[position]);
  }
  if (axes == shape()) return *this;
  Data part{std::move(chosen), std::move(axes), backend(), plugin(), stages()};
  if (data_->is_pipeline) {
    const int axis = axis_index(stages());
    if (part.axes[axis].size == 1 && std::ssize(part.devices) * shape()[axis].size == size()) {
      part.stage = static_cast<int>(begins[axis]);
      part.pipeline = *this;
    }
  }
  return Mesh(std::move(part));
}

Mesh Mesh::reshape(std::vector<Axis> axes) const {
  if (const int wanted = checked_size(axes); wanted != size()) {
    fail<ShardingError>(
        "reshape: the mesh {} has {} devices, but {} has {}. Keep the number, or take a submesh.",
        describe(shape()), size(), describe(axes), wanted);
  }
  return Mesh(Data{devices(), std::move(axes), backend(), plugin()});
}

bool Mesh::has_same_devices(const Mesh& other) const {
  return data_ == other.data_ ||
         (data_->devices_hash == other.data_->devices_hash && devices() == other.devices() &&
          backend() == other.backend() && plugin() == other.plugin());
}

bool Mesh::operator==(const Mesh& other) const {
  return data_ == other.data_ ||
         (hash() == other.hash() && shape() == other.shape() && has_same_devices(other));
}

std::string Mesh::to_string() const {
  if (const std::optional<int> index = stage()) {
    return fmt::format("{}.submesh({}=slice({}, {}))", all_stages().to_string(), stages(), *index,
                       *index + 1);
  }
  const bool is_default = devices() == default_devices(size(), backend().has_value());
  return fmt::format("Mesh({}{}{}{})", describe(shape()),
                     is_default ? "" : fmt::format(", devices=[{}]", fmt::join(devices(), ", ")),
                     backend() || plugin() ? ", backend=" + data_->backend_name() : "",
                     stages().empty() ? "" : fmt::format(", stages=\"{}\"", stages()));
}

}  // namespace shardwise
