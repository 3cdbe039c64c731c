#pragma once

#include <optional>
#include <string>

namespace shardwise::pjrt {

// XLA's CPU plugin ends the process if a device waits 40 s at a collective, as it does for a peer
// that is still busy with an earlier run. Only XLA_FLAGS lifts that limit, and the plugin reads it
// once, as it starts. So the variable holds our flag, before the user's, while this object lives;
// other copies of XLA, and child processes, may not know the flag.
class StartFlags {
 public:
  explicit StartFlags(const std::string& path);
  ~StartFlags();
  StartFlags(const StartFlags&) = delete;
  StartFlags& operator=(const StartFlags&) = delete;

 private:
  bool is_set_ = false;
  std::optional<std::string> previous_;
};

}  // namespace shardwise::pjrt
