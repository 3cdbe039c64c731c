#pragma once

#include <string>

#include "formats/stored_tensor.h"

namespace shardwise::formats {

// Reads and checks the header of a safetensors file: 8 bytes of length, then that much JSON, which
// gives each tensor's dtype, shape and byte range. The ranges must tile the rest of the file.
StoredTensors open_safetensors(const std::string& path);

}  // namespace shardwise::formats
