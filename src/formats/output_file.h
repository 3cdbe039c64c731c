#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

// Writing that outlasts a kill or a power cut. Failures are std::filesystem::filesystem_error.
namespace shardwise::formats {

namespace fs = std::filesystem;

// A new file, open for writing from any thread.
class OutputFile {
 public:
  explicit OutputFile(const fs::path& path);  // which must not exist
  ~OutputFile();
  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;

  // Claims the space, if the file system can, so that a full disk is noticed at once.
  void reserve(int64_t bytes) const;

  void write(int64_t offset, const std::byte* data, int64_t count) const;
  void write(int64_t offset, std::string_view text) const;

  // Sets the disk to work on these bytes, and does not wait.
  void start_flush(int64_t offset, int64_t count) const;
  void flush() const;

 protected:
  OutputFile() = default;

  fs::path path_;  // as errors name it
  int descriptor_ = -1;
};

// The next contents of `path`, in a hidden file beside it until commit() renames that. One thread
// of one process has a path's Replacement at a time, so it also serves as a lock. What a killed
// writer left is reused.
class Replacement : public OutputFile {
 public:
  explicit Replacement(fs::path path);  // waits for its turn
  ~Replacement();

  void commit();
  bool is_committed() const { return is_committed_; }

  // Whether someone has the Replacement of `path`.
  static bool is_taken(const fs::path& path);

 private:
  bool try_to_take();

  fs::path draft_;
  bool is_committed_ = false;
};

// `path`, absolute, so that it means the same after a change of directory.
fs::path path_to_write(const std::string& path);

// Makes the folder and its parents, if they are missing. Returns whether it was.
bool make_folder(const fs::path& folder);

// Makes the folder's list of names durable.
void flush_folder(const fs::path& folder);

std::vector<std::string> names_in(const fs::path& folder);

// Leaves what cannot be removed, for a later save to try again.
void remove_files(const fs::path& folder, const std::vector<std::string>& names);

// 16 hexadecimal digits that no other save has used.
std::string new_token();

// Whether `name` is `pattern` with a number for each '#', and a token for each '*'.
bool is_named_like(std::string_view name, std::string_view pattern);

}  // namespace shardwise::formats
