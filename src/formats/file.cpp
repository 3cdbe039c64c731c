#include "formats/file.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>
#include <system_error>

#include "base/error.h"
#include "formats/json.h"

namespace shardwise::formats {

File::File(std::string path) : path_(std::move(path)) {
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  descriptor_ = ::open(path_.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
  if (descriptor_ < 0) {
    const std::error_code cause(errno, std::generic_category());
    throw std::filesystem::filesystem_error("load", path_, cause);
  }
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    ::close(descriptor_);
    reject(path_, "it is not a regular file", "Save its contents to a file, and load that");
  }
  size_ = status.st_size;
  modified_ = status.st_mtim;
}

File::~File() { ::close(descriptor_); }

void File::read(int64_t offset, int64_t count, std::byte* out) const {
  for (int64_t done = 0; done < count;) {
    const ssize_t got = ::pread(descriptor_, out + done, count - done, offset + done);
    if (got > 0) {
      done += got;
    } else if (got == 0) {
      reject(path_, "it was truncated after it was opened", "Restore it, and load it again");
    } else if (errno != EINTR) {
      reject(path_, "reading it failed: " + std::generic_category().message(errno),
             "Check the disk, and load it again");
    }
  }
}

std::string File::read_text(int64_t offset, int64_t count) const {
  std::string text(count, '\0');
  read(offset, count, reinterpret_cast<std::byte*>(text.data()));
  return text;
}

void File::check_unchanged() const {
  struct stat status {};
  if (::fstat(descriptor_, &status) != 0 || status.st_size != size_ ||
      status.st_mtim.tv_sec != modified_.tv_sec || status.st_mtim.tv_nsec != modified_.tv_nsec) {
    reject(path_, "it was changed after it was opened",
           "Load it again, and sync its tensors before anything writes to it");
  }
}

void reject(std::string_view path, std::string_view cause, std::string_view way_out) {
  fail<FormatError>("load: {}: {}. {}.", in_quotes(path), cause, way_out);
}

}  // namespace shardwise::formats
