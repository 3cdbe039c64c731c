#pragma once

#include <map>
#include <string>

#include "shardwise/tensor.h"

namespace shardwise {

using NamedTensors = std::map<std::string, Tensor>;

// Opens a .safetensors file, or a Hugging Face model folder, as tensors on the virtual device.
// Only headers are read now; when a tensor is used, each device reads its own box.
//
// Throws FormatError for a damaged or unsupported file, and std::filesystem::filesystem_error if
// the system cannot open `path`.
NamedTensors load(const std::string& path);

// The tensors that `like` names, in its dtypes and layouts. FormatError if one of them is missing
// or has another shape.
NamedTensors load(const std::string& path, const NamedTensors& like);

}  // namespace shardwise
