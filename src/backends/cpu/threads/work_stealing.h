#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>

#include "backends/cpu/threads/sync.h"

// Cores that do equal work drift apart, most of all on a shared machine. So one that would wait
// takes pieces of a slower one's work. A piece is the same computation whoever runs it, and so
// gives the same bits.
namespace shardwise::cpu {

// The pieces of work that one thread is about to do.
class alignas(kFalseSharingBytes) Offer {
 public:
  // Calls `piece(index, scratch)` once for each index below `count`, and returns when all calls
  // have. Each gets the scratch of the thread that makes it. Throws what one of them threw.
  template <class Piece>
  void run(int count, std::byte* scratch, const Piece& piece) {
    context_ = &piece;
    function_ = [](const void* context, int index, std::byte* own) {
      (*static_cast<const Piece*>(context))(index, own);
    };
    run_pieces(count, scratch);
  }

  bool has_pieces() const { return left_ > 0; }

  // Runs a piece on another thread, and returns whether there was one.
  bool steal(std::byte* scratch);

 private:
  void run_pieces(int count, std::byte* scratch);

  // The index of a piece that nobody has begun, or -1. It stays this thread's to run.
  int take();
  void run_piece(int index, std::byte* scratch);

  const void* context_ = nullptr;
  void (*function_)(const void* context, int index, std::byte* scratch) = nullptr;
  int count_ = 0;
  std::atomic<int> left_ = 0;
  std::atomic<int> unfinished_ = 0;
  std::atomic<bool> has_failed_ = false;
  std::exception_ptr failure_;
  Notifier finished_;
};

// Waits as `progress.wait_for(value)` does, and meanwhile steals from `offers`. Nothing in
// `scratch` survives, and it must be as large as that of their owners.
void steal_until(Progress& progress, int64_t value, std::span<Offer* const> offers,
                 std::byte* scratch);

}  // namespace shardwise::cpu
