#include "runtime/host_block.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <new>

#include "base/shape.h"
#include "runtime/machine.h"

namespace shardwise {
namespace {

bool is_mapped(int64_t bytes) { return bytes >= HostBlock::kHugePageBytes; }

int64_t padded_length(int64_t bytes) {
  const int64_t unit = is_mapped(bytes) ? sysconf(_SC_PAGESIZE) : HostBlock::kAlignment;
  return ceil_div(bytes + HostBlock::kAlignment, unit) * unit;
}

// Maps a huge page too many, then gives back what lies before and after the aligned part.
void* map_huge_pages(int64_t length) {
  constexpr int64_t kSpare = HostBlock::kHugePageBytes;
  void* mapping =
      mmap(nullptr, length + kSpare, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr)
  const int64_t head = -reinterpret_cast<uintptr_t>(mapping) % kSpare;
  std::byte* start = static_cast<std::byte*>(mapping) + head;
  if (head > 0) munmap(mapping, head);
  munmap(start + length, kSpare - head);
  madvise(start, length, MADV_HUGEPAGE);
  return start;
}

}  // namespace

HostBlock::HostBlock(int64_t bytes) {
  if (is_mapped(bytes) && bytes > machine_memory_bytes()) throw std::bad_alloc();
  const int64_t length = padded_length(bytes);
  void* data = is_mapped(bytes) ? map_huge_pages(length) : std::aligned_alloc(kAlignment, length);
  if (data == nullptr) throw std::bad_alloc();
  data_ = {static_cast<std::byte*>(data), Release{bytes}};
}

void HostBlock::Release::operator()(std::byte* data) const {
  if (is_mapped(size)) {
    munmap(data, padded_length(size));
  } else {
    std::free(data);
  }
}

}  // namespace shardwise
