#pragma once

#include <vector>

#include "backends/cpu/exchange/remote.h"

namespace shardwise::cpu {

// The shards that one send of a pipeline takes out of this process, or brings into it. They go
// from memory to memory, with no buffer between. All sends share one tag, since every process
// starts them in the pipeline's order.
class ShardMessages final : public RemoteTransfer {
 public:
  enum class Direction : uint8_t { Outgoing, Incoming };

  ShardMessages(Direction direction, Source source)
      : RemoteTransfer("pipeline", source), direction_(direction) {}

  // Holds the array, which has its memory, for as long as this object lives.
  void add(const ArrayPtr& array, int position, int process);
  bool empty() const { return messages_.empty(); }

  void begin(const Frame& /*frame*/) override {}
  bool advance(Staging& staging) override;
  bool is_finished() const override { return finished_ == messages_.size(); }
  bool is_urgent() const override { return false; }
  std::vector<int> awaited_processes() const override;

 private:
  struct Message {
    ArrayPtr array;
    Transport::Buffer buffer;
    int process = 0;
    Transport::Request request = 0;
  };

  Direction direction_;
  std::vector<Message> messages_;
  size_t posted_ = 0;
  size_t finished_ = 0;
};

}  // namespace shardwise::cpu
