#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <vector>

namespace shardwise {

// 128 bits: enough to stand for what was hashed, as a cache key.
struct Digest {
  uint64_t low = 0;
  uint64_t high = 0;
  bool operator==(const Digest&) const = default;
};

// Collects values and hashes them with xxHash. The result is the same in every process.
class Hasher {
 public:
  Hasher& add(uint64_t word) {
    words_.push_back(word);
    return *this;
  }
  Hasher& add(const std::vector<int64_t>& values);
  Hasher& add(std::string_view text);

  Digest digest() const;
  uint64_t hash() const;

 private:
  std::vector<uint64_t> words_;
};

// A cheap, order-dependent combination, for hash tables that also compare their keys.
constexpr uint64_t hash_combine(uint64_t seed, uint64_t value) {
  seed = (seed ^ (seed >> 29)) * 0xbf58476d1ce4e5b9ULL + value;
  return (seed ^ (seed >> 32)) * 0x9e3779b97f4a7c15ULL + 1;
}

struct DigestHash {
  size_t operator()(const Digest& digest) const { return digest.low; }
};

}  // namespace shardwise
