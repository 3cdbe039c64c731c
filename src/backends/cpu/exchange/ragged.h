#pragma once

#include <cstdint>
#include <deque>
#include <vector>

#include "backends/cpu/exchange/pull.h"
#include "backends/cpu/exchange/remote.h"

namespace shardwise::cpu {

// A `ragged_exchange` node, bound to memory. What moves is read from its tables in each run.
//
// At the start, each device fills the rows of its result that no segment will reach. At the wait,
// it copies the segments that come from this process. The others arrive as messages.
class RaggedExchange {
 public:
  struct Segment {
    int64_t from = 0;  // rows
    int64_t to = 0;
    int64_t length = 0;
  };

  RaggedExchange(const BodyFrame& body_frame, const Instruction& instruction);

  // The devices of the copy of the one at `position`, by part.
  std::vector<int> peers_of(int position) const;

  // `covered` is a list to reuse. Each thread needs its own.
  void fill(const Frame& frame, int position, int thread, int threads,
            std::vector<Range>& covered) const;

  // `sources` has the position of each part's device, or -1 if it is in another process.
  void pull(const Frame& frame, int position, const std::vector<int>& sources, int thread,
            int threads) const;

  // The bytes that reach a device from all others.
  int64_t bytes_received(const Frame& frame, int position) const;

 private:
  friend class RemoteRaggedExchange;

  Segment segment(const Frame& frame, const Shards& table, int position, int64_t part,
                  int64_t j) const;
  int64_t row_bytes(int position) const;

  Layout layout_;
  Shards base_;
  Shards rows_;  // dense
  Shards sent_;
  Shards received_;
  Shards result_;
  int64_t parts_;
  int64_t segments_;  // for each pair of parts
};

// The segments of a RaggedExchange that cross between processes. Each goes from one stack straight
// into the other, and empty ones are not sent.
class RemoteRaggedExchange final : public RemoteTransfer {
 public:
  // `number` is as for a RemoteExchange. `exchange` must outlive this.
  RemoteRaggedExchange(const RaggedExchange& exchange, int64_t number, Source source);

  bool has_partners() const { return !lanes_.empty(); }

  void begin(const Frame& frame) override;
  bool advance(Staging& staging) override;
  bool is_finished() const override;
  std::vector<int> awaited_processes() const override;

 private:
  // A device here, and the part at the other end.
  struct Link {
    int position = 0;
    int64_t part = 0;
  };

  struct Message {
    std::byte* data = nullptr;
    int64_t bytes = 0;
  };

  // All that goes to one process, or comes from it. Both ends list it in the same order.
  struct Lane {
    int process = 0;
    bool is_incoming = false;
    std::vector<Link> links;
    std::vector<Message> messages;  // of this run
    size_t finished = 0;
    std::deque<Transport::Request> in_flight;
  };

  void list_messages(const Frame& frame, Lane& lane, const Link& link) const;
  bool advance(Lane& lane) const;

  const RaggedExchange& exchange_;
  int tag_;
  std::vector<Lane> lanes_;
  bool is_new_ = false;  // a run with no message must still be seen to finish
};

}  // namespace shardwise::cpu
