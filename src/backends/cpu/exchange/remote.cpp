#include "backends/cpu/exchange/remote.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/error.h"
#include "base/job.h"
#include "mesh/slabs.h"
#include "runtime/processes/peers.h"

namespace shardwise::cpu {
namespace {

// A waiting process sees progress only when a slab ends, and polls ever less often without.
constexpr int64_t kCopiedSlabBytes = int64_t{1} << 20;
constexpr size_t kCopiesInFlight = 32;
constexpr size_t kSlabsInFlight = 4;

// Slabs up to this size are packed, into messages of the smallest block.
constexpr int64_t kParcelBytes = int64_t{8} << 10;

// The staging buffers, one for each process, add up to about kStagedBytes. Each stays within the
// two bounds.
constexpr int64_t kStagedBytes = int64_t{4} << 20;
constexpr int64_t kSmallestBlock = int64_t{64} << 10;
constexpr int64_t kLargestBlock = int64_t{1} << 20;

}  // namespace

int64_t Staging::block_bytes() {
  return std::clamp(kStagedBytes / process_count(), kSmallestBlock, kLargestBlock);
}

std::byte* Staging::take() {
  if (unused_.empty()) return blocks_.emplace_back(block_bytes()).data();
  std::byte* block = unused_.back();
  unused_.pop_back();
  return block;
}

std::string RemoteTransfer::subject() const {
  const std::string line = source_.is_known() ? " (" + source_.to_string() + ")" : "";
  return fmt::format("{}{}: {}", kind_, line, name_processes({process_index()}));
}

int RemoteTransfer::first_tag_of(int64_t number) {
  constexpr int kNumbers = (Transport::kTags - kFirstExchangeTag) / 2;
  return kFirstExchangeTag + 2 * static_cast<int>(number % kNumbers);
}

RemoteExchange::RemoteExchange(const Relay& relay, const Exchange& exchange, const Shards& from,
                               const Shards& to, int64_t number, Source source)
    : RemoteTransfer(exchange.kind(), source), to_(to), reducer_(exchange.reducer) {
  const int tag = first_tag_of(number);
  stages_ = {Stage{&from, tag}, Stage{&to, tag + 1}};
  bind(stages_[0], relay.first, exchange.reduced != 0);
  bind(stages_[1], relay.second, false);
}

void RemoteExchange::bind(Stage& stage, const Relay::Stage& plan, bool reduces) {
  const int64_t elements =
      (reduces ? Staging::block_bytes() : kCopiedSlabBytes) / size_of(to_.dtype());
  const size_t window = reduces ? kSlabsInFlight : kCopiesInFlight;
  stage.incoming.window = window;
  for (const Relay::Inbox& inbox : plan.inboxes) {
    for (Box& box : slabs_of(inbox.box, elements)) {
      stage.incoming.slabs.push_back({std::move(box), inbox.position, inbox.parts});
    }
  }
  // Each process sends first to the one after it, so that they do not all send to the same one.
  std::map<int, Lane> lanes;
  for (const Relay::Outbox& outbox : plan.outboxes) {
    const int distance = (outbox.process - process_index() + process_count()) % process_count();
    Lane& lane = lanes.try_emplace(distance, Lane{outbox.process, {}, window}).first->second;
    for (Box& box : slabs_of(outbox.box, elements)) {
      lane.slabs.push_back({std::move(box), 0, outbox.parts});
    }
  }
  for (auto& entry : lanes) stage.outgoing.push_back(std::move(entry.second));
  if (reduces) return;
  pack_small_slabs(stage.incoming, true);
  for (Lane& lane : stage.outgoing) pack_small_slabs(lane, false);
}

// The slabs between two processes are in the same order in both, so both pack them alike.
void RemoteExchange::pack_small_slabs(Lane& lane, bool is_incoming) const {
  const int64_t size = size_of(to_.dtype());
  const auto parcel_of = [&](Slab& slab) {
    return Parcel{std::move(slab.box), is_incoming ? slab.position : slab.parts[0].sources[0]};
  };
  std::vector<Slab> packed;
  std::map<int, size_t> open;  // by process: its last slab, if more parcels may join it
  for (Slab& slab : lane.slabs) {
    const int process = slab.parts[0].process;
    const int64_t count = element_count(slab.box);
    const auto last = open.extract(process);
    if (count * size <= kParcelBytes) {
      const bool joins =
          last && (element_count(packed[last.mapped()].box) + count) * size <= kSmallestBlock;
      open[process] = joins ? last.mapped() : packed.size();
      if (joins) {
        Slab& row = packed[last.mapped()];
        const int64_t before = element_count(row.box);
        if (row.parcels.empty()) row.parcels.push_back(parcel_of(row));
        row.parcels.push_back(parcel_of(slab));
        row.box = {Range{0, before + count}};
        continue;
      }
    }
    packed.push_back(std::move(slab));
  }
  lane.slabs = std::move(packed);
}

void RemoteExchange::copy_parcels(const Shards& shards, const Slab& slab, std::byte* block,
                                  bool is_incoming) const {
  for (const Parcel& parcel : slab.parcels) {
    const Transport::Buffer own = in_shard(shards, parcel.position, parcel.box);
    const Transport::Buffer packed = in_block(block, parcel.box);
    const Transport::Buffer& to = is_incoming ? own : packed;
    const Transport::Buffer& from = is_incoming ? packed : own;
    copy_strided(to.data, to.byte_strides, from.data, from.byte_strides, own.extents,
                 size_of(to_.dtype()));
    block += element_count(parcel.box) * size_of(to_.dtype());
  }
}

void RemoteExchange::begin(const Frame& frame) {
  frame_ = &frame;
  for (Stage& stage : stages_) {
    stage.incoming.finished = 0;
    for (Lane& lane : stage.outgoing) lane.finished = 0;
  }
}

bool RemoteExchange::advance(Staging& staging) {
  bool has_moved = false;
  bool has_sources = true;
  for (Stage& stage : stages_) {
    has_moved |= advance(stage, stage.incoming, staging);
    if (!has_sources) break;
    for (Lane& lane : stage.outgoing) has_moved |= advance(stage, lane, staging);
    has_sources = stage.incoming.is_finished();
  }
  return has_moved;
}

bool RemoteExchange::advance(const Stage& stage, Lane& lane, Staging& staging) {
  const bool is_incoming = &lane == &stage.incoming;
  const auto has_arrived = [](Message& message) {
    if (message.request && transport().is_done(*message.request)) message.request.reset();
    return !message.request;
  };
  bool has_moved = false;
  for (; !lane.in_flight.empty(); lane.in_flight.pop_front(), ++lane.finished) {
    std::vector<Message>& messages = lane.in_flight.front();
    if (!std::all_of(messages.begin(), messages.end(), has_arrived)) break;
    if (is_incoming) deliver(lane.slabs[lane.finished], messages, staging);
    for (const Message& message : messages) {
      if (message.block != nullptr) staging.give_back(message.block);
    }
    has_moved = true;
  }
  while (lane.in_flight.size() < std::min(lane.window, lane.slabs.size() - lane.finished)) {
    const Slab& slab = lane.slabs[lane.finished + lane.in_flight.size()];
    lane.in_flight.push_back(is_incoming ? receive(stage, slab, staging)
                                         : send(stage, lane.process, slab, staging));
    has_moved = true;
  }
  return has_moved;
}

std::vector<RemoteExchange::Message> RemoteExchange::send(const Stage& stage, int process,
                                                          const Slab& slab, Staging& staging) {
  std::vector<Message> messages;
  for (const Relay::Part& part : slab.parts) {
    Message& message = messages.emplace_back(Message{process});
    if (!slab.parcels.empty()) {
      message.block = staging.take();
      copy_parcels(*stage.from, slab, message.block, false);
    }
    const Transport::Buffer buffer =
        slab.parcels.empty() ? partial_of(*stage.from, part, slab.box, staging, message.block)
                             : in_block(message.block, slab.box);
    message.request = transport().send(process, stage.tag, buffer);
  }
  return messages;
}

std::vector<RemoteExchange::Message> RemoteExchange::receive(const Stage& stage, const Slab& slab,
                                                             Staging& staging) {
  std::vector<Message> messages;
  for (const Relay::Part& part : slab.parts) {
    Message& message = messages.emplace_back(Message{part.process});
    if (part.process == process_index()) continue;
    if (slab.parts.size() > 1 || !slab.parcels.empty()) message.block = staging.take();
    message.request =
        transport().receive(part.process, stage.tag,
                            message.block != nullptr ? in_block(message.block, slab.box)
                                                     : in_shard(to_, slab.position, slab.box));
  }
  return messages;
}

// A slab of one part and no parcels has been received in its place.
void RemoteExchange::deliver(const Slab& slab, const std::vector<Message>& messages,
                             Staging& staging) {
  if (slab.parts.size() == 1) return copy_parcels(to_, slab, messages[0].block, true);
  std::vector<Transport::Buffer> terms;
  std::vector<std::byte*> own_blocks(slab.parts.size());
  terms.reserve(slab.parts.size());
  for (size_t i = 0; i < slab.parts.size(); ++i) {
    terms.push_back(messages[i].block != nullptr ? in_block(messages[i].block, slab.box)
                                                 : partial_of(*stages_[0].from, slab.parts[i],
                                                              slab.box, staging, own_blocks[i]));
  }
  combine(in_shard(to_, slab.position, slab.box), terms);
  for (std::byte* block : own_blocks) {
    if (block != nullptr) staging.give_back(block);
  }
}

Transport::Buffer RemoteExchange::in_shard(const Shards& shards, int position,
                                           const Box& box) const {
  const Shards::Shard& shard = shards[position];
  return {frame_->at(shard.address, position) + offset_within(shard.box, shard.byte_strides, box),
          size_of(to_.dtype()), extents(box), shard.byte_strides};
}

Transport::Buffer RemoteExchange::in_block(std::byte* block, const Box& box) const {
  const int64_t element_size = size_of(to_.dtype());
  return {block, element_size, extents(box), dense_strides(extents(box), element_size)};
}

// Combines this process's sources of `part` into one term. Several sources take a staging buffer,
// which is returned in `block`.
Transport::Buffer RemoteExchange::partial_of(const Shards& from, const Relay::Part& part,
                                             const Box& box, Staging& staging,
                                             std::byte*& block) const {
  std::vector<Transport::Buffer> terms;
  terms.reserve(part.sources.size());
  for (int source : part.sources) terms.push_back(in_shard(from, source, box));
  if (terms.size() == 1) return std::move(terms.front());
  block = staging.take();
  Transport::Buffer partial = in_block(block, box);
  combine(partial, terms);
  return partial;
}

void RemoteExchange::combine(const Transport::Buffer& out,
                             const std::vector<Transport::Buffer>& terms) const {
  std::vector<Ints> strides;
  Pull::Terms pointers;
  for (const Transport::Buffer& term : terms) {
    pointers.push_back({term.data, static_cast<int>(strides.size())});
    strides.push_back(term.byte_strides);
  }
  StridedReduce(to_.dtype(), reducer_, out.extents, out.byte_strides, strides)
      .run(out.data, pointers, 0, 1);
}

bool RemoteExchange::is_finished() const {
  return std::all_of(stages_.begin(), stages_.end(), [](const Stage& stage) {
    return stage.incoming.is_finished() &&
           std::all_of(stage.outgoing.begin(), stage.outgoing.end(),
                       [](const Lane& lane) { return lane.is_finished(); });
  });
}

// Only the earliest unfinished stage counts: the processes that hold up the second may themselves
// be waiting for the first.
std::vector<int> RemoteExchange::awaited_processes() const {
  std::set<int> processes;
  const auto add = [&](const Lane& lane) {
    if (lane.in_flight.empty()) return;
    for (const Message& message : lane.in_flight.front()) {
      if (!message.request) continue;
      processes.insert(message.process);
      break;
    }
  };
  for (const Stage& stage : stages_) {
    add(stage.incoming);
    for (const Lane& lane : stage.outgoing) add(lane);
    if (!processes.empty()) break;
  }
  return {processes.begin(), processes.end()};
}

}  // namespace shardwise::cpu
