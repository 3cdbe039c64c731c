#include "formats/output_file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <random>
#include <thread>

#include "base/error.h"
#include "base/hash.h"
#include "base/shape.h"
#include "formats/json.h"
#include "runtime/interrupt.h"

namespace shardwise::formats {
namespace {

constexpr mode_t kAnyone = 0666;  // less the umask
constexpr size_t kTokenDigits = 16;
constexpr std::chrono::minutes kLockPatience{10};
constexpr std::chrono::milliseconds kLockPeriod{5};

[[noreturn]] void fail_on(const fs::path& path, int cause = errno) {
  throw fs::filesystem_error("save", path, std::error_code(cause, std::generic_category()));
}

// Of one length, however long the name is.
fs::path draft_of(const fs::path& path) {
  const uint64_t name = Hasher().add(path.filename().native()).hash();
  return path.parent_path() / fmt::format(".shardwise-{:016x}.draft", name);
}

// A file system that has no locks lets everyone in.
bool try_to_lock(int descriptor) {
  return ::flock(descriptor, LOCK_EX | LOCK_NB) == 0 || (errno != EWOULDBLOCK && errno != EINTR);
}

}  // namespace

OutputFile::OutputFile(const fs::path& path) : path_(path) {
  descriptor_ = ::open(path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, kAnyone);
  if (descriptor_ < 0) fail_on(path_);
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) ::close(descriptor_);
}

void OutputFile::reserve(int64_t bytes) const {
  if (::fallocate(descriptor_, 0, 0, bytes) == 0) return;
  if (errno == ENOSPC || errno == EDQUOT || errno == EFBIG) fail_on(path_);
}

void OutputFile::write(int64_t offset, const std::byte* data, int64_t count) const {
  for (int64_t done = 0; done < count;) {
    const ssize_t put = ::pwrite(descriptor_, data + done, count - done, offset + done);
    if (put > 0) {
      done += put;
    } else if (put == 0 || errno != EINTR) {
      fail_on(path_, put == 0 ? ENOSPC : errno);
    }
  }
}

void OutputFile::write(int64_t offset, std::string_view text) const {
  write(offset, reinterpret_cast<const std::byte*>(text.data()), std::ssize(text));
}

void OutputFile::start_flush(int64_t offset, int64_t count) const {
  ::sync_file_range(descriptor_, offset, count, SYNC_FILE_RANGE_WRITE);  // flush() reports failures
}

void OutputFile::flush() const {
  while (::fsync(descriptor_) != 0) {
    if (errno != EINTR) fail_on(path_);
  }
}

Replacement::Replacement(fs::path path) : draft_(draft_of(path)) {
  path_ = std::move(path);
  if (fs::is_directory(path_)) fail_on(path_, EISDIR);
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (!try_to_take()) {
    if (std::chrono::steady_clock::now() > deadline) {
      fail<StateError>(
          "save: another save has been writing {} for {} minutes. End it, or save elsewhere.",
          in_quotes(path_.native()), kLockPatience.count());
    }
    check_interrupt();
    std::this_thread::sleep_for(kLockPeriod);
  }
  if (::ftruncate(descriptor_, 0) != 0) fail_on(path_);
  // A private file stays private.
  struct stat old {};
  if (::stat(path_.c_str(), &old) == 0) ::fchmod(descriptor_, (old.st_mode & kAnyone) | S_IWUSR);
}

bool Replacement::try_to_take() {
  descriptor_ =
      ::open(draft_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, kAnyone);
  if (descriptor_ < 0) fail_on(path_);
  // Between the two calls, the last holder may have renamed or removed what was opened.
  struct stat opened {};
  struct stat named {};
  if (try_to_lock(descriptor_) && ::fstat(descriptor_, &opened) == 0 &&
      ::lstat(draft_.c_str(), &named) == 0 && opened.st_ino == named.st_ino) {
    return true;
  }
  ::close(descriptor_);
  descriptor_ = -1;
  return false;
}

Replacement::~Replacement() {
  if (!is_committed_) ::unlink(draft_.c_str());
}

void Replacement::commit() {
  flush();
  if (::rename(draft_.c_str(), path_.c_str()) != 0) fail_on(path_);
  is_committed_ = true;
  flush_folder(path_.parent_path());
}

bool Replacement::is_taken(const fs::path& path) {
  const int descriptor = ::open(draft_of(path).c_str(), O_WRONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return false;
  const bool is_free = try_to_lock(descriptor);
  ::close(descriptor);
  return !is_free;
}

fs::path path_to_write(const std::string& path) {
  if (path.empty() || contains(path, '\0')) fail_on(path, path.empty() ? ENOENT : EINVAL);
  // By its first part, since a path library may have made one slash of the two.
  const std::string first = path.substr(0, path.find('/'));
  if (first != path && first.ends_with(':') && !fs::is_directory(first)) {
    fail<ShapeError>("save: {} is a URL. Give a path on a mounted file system.", in_quotes(path));
  }
  const fs::path whole = fs::absolute(path);
  return whole.has_filename() ? whole : whole.parent_path();
}

bool make_folder(const fs::path& folder) {
  if (fs::is_directory(folder)) return false;
  make_folder(folder.parent_path());
  if (::mkdir(folder.c_str(), 0777) != 0) {
    const int cause = errno;
    if (fs::is_directory(folder)) return false;  // another process was first
    fail_on(folder, cause == EEXIST ? ENOTDIR : cause);
  }
  flush_folder(folder.parent_path());
  return true;
}

void flush_folder(const fs::path& folder) {
  const int descriptor = ::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (descriptor < 0) return;  // one may be allowed to write there, and not to read
  const int cause = ::fsync(descriptor) == 0 ? 0 : errno;
  ::close(descriptor);
  // The others say that this file system does not flush folders.
  if (cause == EIO || cause == ENOSPC || cause == EDQUOT) fail_on(folder, cause);
}

std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder)) {
    names.push_back(entry.path().filename());
  }
  std::sort(names.begin(), names.end());
  return names;
}

void remove_files(const fs::path& folder, const std::vector<std::string>& names) {
  for (const std::string& name : names) ::unlink((folder / name).c_str());
}

std::string new_token() {
  std::random_device source;
  return fmt::format("{:08x}{:08x}", source(), source());
}

bool is_named_like(std::string_view name, std::string_view pattern) {
  for (const char wanted : pattern) {
    size_t length = name.starts_with(wanted) ? 1 : 0;
    if (wanted == '#' || wanted == '*') {
      const char* digits = wanted == '#' ? "0123456789" : "0123456789abcdef";
      length = std::min(name.find_first_not_of(digits), name.size());
    }
    if (length == 0 || (wanted == '*' && length != kTokenDigits)) return false;
    name.remove_prefix(length);
  }
  return name.empty();
}

}  // namespace shardwise::formats
