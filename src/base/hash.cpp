#include "base/hash.h"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardwise {

Hasher& Hasher::add(const std::vector<int64_t>& values) {
  words_.push_back(values.size());
  words_.insert(words_.end(), values.begin(), values.end());
  return *this;
}

Hasher& Hasher::add(std::string_view text) { return add(XXH3_64bits(text.data(), text.size())); }

Digest Hasher::digest() const {
  const XXH128_hash_t hash = XXH3_128bits(words_.data(), words_.size() * sizeof(uint64_t));
  return {hash.low64, hash.high64};
}

uint64_t Hasher::hash() const { return digest().low; }

}  // namespace shardwise
