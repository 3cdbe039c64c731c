#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>

#include "formats/file.h"
#include "runtime/host_source.h"

namespace shardwise::formats {

using StoredTensors = std::map<std::string, std::shared_ptr<const HostSource>>;

// The row-major, little-endian tensor that starts `offset` bytes into `file`, and fits in it.
std::shared_ptr<const HostSource> stored_tensor(std::shared_ptr<const File> file, int64_t offset,
                                                TensorType type);

}  // namespace shardwise::formats
