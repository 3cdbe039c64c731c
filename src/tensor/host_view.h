#pragma once

#include <string_view>

#include "base/shape.h"
#include "shardwise/tensor.h"

namespace shardwise {

// The type of a caller's array. ShapeError, starting with `op`, if it cannot be a tensor's.
TensorType checked_type(std::string_view op, const HostView& array);

// Refuses `x` if the machine cannot hold `bytes` of it both on its devices and on the host. The
// system would promise the memory, and then kill the process for using it.
void check_room_for_copy(std::string_view op, const Tensor& x, int64_t bytes);

// Host memory for an array of that type, or MemoryLimitError.
std::vector<std::byte> host_buffer(std::string_view op, const TensorType& type);
[[noreturn]] void fail_no_host_memory(std::string_view op, const TensorType& type);

}  // namespace shardwise
