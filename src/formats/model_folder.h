#pragma once

#include <string>

#include "formats/stored_tensor.h"

namespace shardwise::formats {

// Opens a safetensors file, an index of several, or a Hugging Face model folder. Of a folder it
// takes the first of: model.safetensors, model.safetensors.index.json, its only other index, its
// only other safetensors file.
//
// An index names files inside its own folder. They may be links to anywhere, as in the hub's cache.
StoredTensors open_weights(const std::string& path);

}  // namespace shardwise::formats
