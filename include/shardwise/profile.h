#pragma once

#include <string>

namespace shardwise {

// Records what the devices do, from its construction to finish(), as a trace that Perfetto opens.
// A process has one at a time. In a job, process 2 writes "trace.2.json" for "trace.json".
class Profile {
 public:
  // Waits for work that is in flight. A path that cannot be written fails here.
  explicit Profile(const std::string& path);

  // Writes nothing.
  ~Profile();

  Profile(const Profile&) = delete;
  Profile& operator=(const Profile&) = delete;

  // Writes the file. Without `wait`, work that is still in flight is missing from it.
  void finish(bool wait = true);

 private:
  std::string path_;
  bool is_finished_ = false;
};

}  // namespace shardwise
