#include "backends/cpu/exchange/shard_messages.h"

#include <algorithm>

#include "runtime/processes/peers.h"

namespace shardwise::cpu {
namespace {

// A waiting process sees progress only when a message ends, and polls ever less often without.
constexpr int64_t kMessageBytes = int64_t{1} << 20;

}  // namespace

void ShardMessages::add(const ArrayPtr& array, int position, int process) {
  const int64_t bytes = as_cpu(array).shard_bytes(position);
  for (int64_t offset = 0; offset < bytes; offset += kMessageBytes) {
    const Transport::Buffer buffer{as_cpu(array).shard(position) + offset,
                                   std::min(kMessageBytes, bytes - offset)};
    messages_.push_back({array, buffer, process});
  }
}

bool ShardMessages::advance(Staging& /*staging*/) {
  Transport& peers = transport();
  const size_t before = posted_ + finished_;
  for (; posted_ < messages_.size(); ++posted_) {
    Message& message = messages_[posted_];
    message.request = direction_ == Direction::Outgoing
                          ? peers.send(message.process, kStageTag, message.buffer)
                          : peers.receive(message.process, kStageTag, message.buffer);
  }
  while (!is_finished() && peers.is_done(messages_[finished_].request)) ++finished_;
  return posted_ + finished_ != before;
}

std::vector<int> ShardMessages::awaited_processes() const {
  return is_finished() ? std::vector<int>() : std::vector{messages_[finished_].process};
}

}  // namespace shardwise::cpu
