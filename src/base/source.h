#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace shardwise {

// A line of the user's program. Cheap to copy, and never part of a cache key.
class Source {
 public:
  Source() = default;
  Source(std::string_view file, int line);

  bool is_known() const { return file_ != nullptr; }

  // Within one process.
  uint64_t hash() const {
    return reinterpret_cast<uintptr_t>(file_) ^ (static_cast<uint64_t>(line_) << 44);
  }

  // "train.py:12", or nothing if it is not known.
  std::string to_string() const;

 private:
  const std::string* file_ = nullptr;  // interned for the life of the process
  int line_ = 0;
};

}  // namespace shardwise
