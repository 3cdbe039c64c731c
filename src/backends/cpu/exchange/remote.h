#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "backends/cpu/exchange/pull.h"
#include "base/source.h"
#include "mesh/relay.h"
#include "runtime/host_block.h"
#include "runtime/processes/transport.h"

namespace shardwise::cpu {

// A pool of buffers for messages in flight: the terms of reductions, and small boxes that are
// packed together. The buffers are reused, and never freed.
class Staging {
 public:
  // The size of a buffer, which is the same in all processes of a job.
  static int64_t block_bytes();

  std::byte* take();
  void give_back(std::byte* block) { unused_.push_back(block); }

 private:
  std::vector<HostBlock> blocks_;
  std::vector<std::byte*> unused_;
};

// What one exchange sends to other processes and receives from them. The ProgressThread runs it,
// any number of times.
class RemoteTransfer {
 public:
  RemoteTransfer(std::string_view kind, Source source) : kind_(kind), source_(source) {}
  virtual ~RemoteTransfer() = default;

  virtual void begin(const Frame& frame) = 0;

  // Does what can be done without waiting, and returns whether there was anything.
  virtual bool advance(Staging& staging) = 0;
  virtual bool is_finished() const = 0;

  // Whether its wait may come within a few kernels of its start.
  virtual bool is_urgent() const { return true; }

  // The start of an error message, such as "all_reduce (train.py:12): process 0".
  std::string subject() const;
  virtual std::vector<int> awaited_processes() const = 0;

  // These counts may be read without the ProgressThread's lock.
  std::atomic<int64_t> runs_begun = 0;
  std::atomic<int64_t> runs_finished = 0;
  std::atomic<int64_t> advances = 0;

 protected:
  // The exchange with that number has this tag and the next.
  static int first_tag_of(int64_t number);

 private:
  std::string_view kind_;
  Source source_;
};

// The messages of a Relay, bound to memory. Copies go from shard to shard with no buffer between,
// except that many small ones for a process travel together, since each message costs kilobytes.
// Reductions go a block at a time, with a few blocks in flight, so that their memory is bounded and
// a term is combined while it is still in cache.
class RemoteExchange final : public RemoteTransfer {
 public:
  // `number` tells this exchange from others that may be under way at once, and is the same in all
  // processes. `from` and `to` must outlive the exchange.
  RemoteExchange(const Relay& relay, const Exchange& exchange, const Shards& from, const Shards& to,
                 int64_t number, Source source);

  void begin(const Frame& frame) override;
  bool advance(Staging& staging) override;
  bool is_finished() const override;
  std::vector<int> awaited_processes() const override;

 private:
  // A small box that travels with others, and the device here that it leaves or reaches.
  struct Parcel {
    Box box;
    int position = 0;
  };

  // One unit of transfer: a slab of one of the Relay's boxes or, if it has parcels, those parcels
  // laid end to end.
  struct Slab {
    Box box;
    int position = 0;  // of the receiving device, if the slab is incoming
    std::vector<Relay::Part> parts;
    std::vector<Parcel> parcels;
  };

  struct Message {
    int process = 0;
    std::optional<Transport::Request> request;  // empty once the message is done
    std::byte* block = nullptr;
  };

  // Slabs that are sent or received in order.
  struct Lane {
    int process = 0;  // the receiver, if the lane is outgoing
    std::vector<Slab> slabs;
    size_t window = 0;  // how many may be in flight
    size_t finished = 0;
    std::deque<std::vector<Message>> in_flight;  // a message for each part of a slab

    bool is_finished() const { return finished == slabs.size(); }
  };

  struct Stage {
    const Shards* from = nullptr;
    int tag = 0;
    Lane incoming;
    std::vector<Lane> outgoing;
  };

  void bind(Stage& stage, const Relay::Stage& plan, bool reduces);
  void pack_small_slabs(Lane& lane, bool is_incoming) const;
  void copy_parcels(const Shards& shards, const Slab& slab, std::byte* block,
                    bool is_incoming) const;
  bool advance(const Stage& stage, Lane& lane, Staging& staging);
  std::vector<Message> send(const Stage& stage, int process, const Slab& slab, Staging& staging);
  std::vector<Message> receive(const Stage& stage, const Slab& slab, Staging& staging);
  void deliver(const Slab& slab, const std::vector<Message>& messages, Staging& staging);

  Transport::Buffer in_shard(const Shards& shards, int position, const Box& box) const;
  Transport::Buffer in_block(std::byte* block, const Box& box) const;
  Transport::Buffer partial_of(const Shards& from, const Relay::Part& part, const Box& box,
                               Staging& staging, std::byte*& block) const;
  void combine(const Transport::Buffer& out, const std::vector<Transport::Buffer>& terms) const;

  const Shards& to_;
  Reducer reducer_;
  std::array<Stage, 2> stages_;
  const Frame* frame_ = nullptr;
};

}  // namespace shardwise::cpu
