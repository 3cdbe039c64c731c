// The input is a file in the cache of compiled programs. It is tried as an entry, and as what an
// entry holds, of which one byte is then damaged.

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "backends/pjrt/disk_cache.h"
#include "support.h"

namespace shardwise::fuzz {
namespace {

constexpr Digest kKey{.low = 2, .high = 1};
constexpr std::string_view kName = "00000000000000010000000000000002.swx";

void require(bool holds) {
  if (!holds) std::abort();
}

std::string entry_for(const pjrt::DiskCache& cache, std::string_view contents) {
  const std::filesystem::path path = std::filesystem::path(folder()) / kName;
  std::filesystem::remove(path);
  cache.write(kKey, contents);
  std::ostringstream entry;
  entry << std::ifstream(path, std::ios::binary).rdbuf();
  return entry.str();
}

}  // namespace

void take(std::string_view input) {
  setenv("SHARDWISE_CACHE_DIR", folder().c_str(), 1);
  const pjrt::DiskCache cache;
  write_file(kName, input);
  if (const auto contents = cache.read(kKey)) require(entry_for(cache, *contents) == input);

  std::string entry = entry_for(cache, input);
  require(cache.read(kKey) == input);
  const uint64_t hash = Hasher().add(input).hash();
  entry[hash % entry.size()] ^= static_cast<char>(1 << (hash >> 61));
  write_file(kName, entry);
  require(!cache.read(kKey));
}

}  // namespace shardwise::fuzz
