#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace shardwise {

// Uninitialised memory from the system, aligned to 64 bytes, with 64 spare bytes after its end for
// vector loads. A large block starts at a huge page, and is backed by them where they are offered.
class HostBlock {
 public:
  static constexpr int64_t kAlignment = 64;
  static constexpr int64_t kHugePageBytes = int64_t{2} << 20;

  HostBlock() = default;

  // Throws std::bad_alloc if the system refuses, or the machine could never hold it.
  explicit HostBlock(int64_t bytes);

  std::byte* data() const { return data_.get(); }
  int64_t size() const { return data_ ? data_.get_deleter().size : 0; }

 private:
  struct Release {
    int64_t size;
    void operator()(std::byte* data) const;
  };
  std::unique_ptr<std::byte, Release> data_;
};

}  // namespace shardwise
