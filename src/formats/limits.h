#pragma once

#include <cstdint>

namespace shardwise::formats {

constexpr int64_t kMaxHeaderBytes = 100'000'000;  // the safetensors library's own limit
constexpr int kMaxJsonDepth = 32;

}  // namespace shardwise::formats
