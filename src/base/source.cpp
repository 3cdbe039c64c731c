#include "base/source.h"

#include <mutex>
#include <set>

namespace shardwise {

Source::Source(std::string_view file, int line) : line_(line) {
  static std::mutex mutex;
  static auto& files = *new std::set<std::string, std::less<>>;  // outlives threads at exit
  const std::lock_guard lock(mutex);
  auto found = files.find(file);
  if (found == files.end()) found = files.emplace(file).first;
  file_ = &*found;
}

std::string Source::to_string() const {
  return is_known() ? *file_ + ":" + std::to_string(line_) : "";
}

}  // namespace shardwise
