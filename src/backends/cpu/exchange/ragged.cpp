#include "backends/cpu/exchange/ragged.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <set>
#include <tuple>
#include <utility>

#include "base/job.h"
#include "mesh/residence.h"
#include "runtime/processes/peers.h"

namespace shardwise::cpu {
namespace {

constexpr int64_t kMessageBytes = int64_t{64} << 20;
constexpr size_t kMessagesInFlight = 32;  // in one lane

// Copies `rows` of a stack that has any strides to the same rows of a dense one.
void copy_rows(std::byte* out, const std::byte* in, const Shards::Shard& from, const Range& rows,
               int64_t element_size) {
  if (rows.empty()) return;
  const int64_t width = from.box[3].size();
  const int64_t row_bytes = width * element_size;
  const int64_t row_stride = from.byte_strides[2];
  const int64_t stride = from.byte_strides[3];
  const bool is_one_number = row_stride == 0 && (stride == 0 || width == 1);
  if (is_one_number && std::count(in, in + element_size, in[0]) == element_size) {
    std::memset(out + rows.begin * row_bytes, static_cast<int>(in[0]), rows.size() * row_bytes);
    return;
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const int64_t run = stride == element_size ? width : 1;
    for (int64_t i = 0; i < width; i += run) {
      std::memcpy(out + row * row_bytes + i * element_size, in + row * row_stride + i * stride,
                  run * element_size);
    }
  }
}

}  // namespace

RaggedExchange::RaggedExchange(const BodyFrame& body_frame, const Instruction& instruction)
    : layout_(body_frame.program().graph.layout(instruction.results[0])),
      base_(body_frame, instruction.operands[0]),
      rows_(body_frame, instruction.operands[1]),
      sent_(body_frame, instruction.operands[2]),
      received_(body_frame, instruction.operands[3]),
      result_(body_frame, instruction.results[0]),
      parts_(sent_[0].box[2].size()),
      segments_(sent_[0].box[3].size()) {}

std::vector<int> RaggedExchange::peers_of(int position) const {
  std::vector<int> peers;
  peers.reserve(parts_);
  for (int64_t part = 0; part < parts_; ++part) {
    peers.push_back(position_with_part(layout_.mesh, layout_.dims[1].axes(), position, part));
  }
  return peers;
}

int64_t RaggedExchange::row_bytes(int position) const {
  return result_[position].box[3].size() * size_of(result_.dtype());
}

// A run that is being stopped may leave anything in a table, so segments are held to the stacks.
RaggedExchange::Segment RaggedExchange::segment(const Frame& frame, const Shards& table,
                                                int position, int64_t part, int64_t j) const {
  const Ints& strides = table[position].byte_strides;
  const std::byte* entry =
      frame.at(table[position].address, position) + part * strides[2] + j * strides[3];
  const auto field = [&](int64_t i, int64_t most) {
    int64_t value = 0;
    std::memcpy(&value, entry + i * strides[4], sizeof value);
    return std::clamp<int64_t>(value, 0, most);
  };
  const int64_t from_rows = rows_[position].box[2].size();
  const int64_t to_rows = result_[position].box[2].size();
  const int64_t from = field(0, from_rows);
  const int64_t to = field(1, to_rows);
  return {from, to, field(2, std::min(from_rows - from, to_rows - to))};
}

void RaggedExchange::fill(const Frame& frame, int position, int thread, int threads,
                          std::vector<Range>& covered) const {
  if (element_count(result_[position].box) == 0) return;
  std::byte* result = frame.at(result_[position].address, position);
  const std::byte* base = frame.at(base_[position].address, position);
  if (result == base) return;
  covered.clear();
  for (int64_t part = 0; part < parts_; ++part) {
    for (int64_t j = 0; j < segments_; ++j) {
      const Segment arriving = segment(frame, received_, position, part, j);
      if (arriving.length > 0) covered.push_back({arriving.to, arriving.to + arriving.length});
    }
  }
  std::ranges::sort(covered, {}, &Range::begin);
  const int64_t rows = result_[position].box[2].size();
  covered.push_back({rows, rows});
  int64_t row = 0;
  for (const Range& next : covered) {
    const Range gap{row, std::max(row, next.begin)};
    copy_rows(result, base, base_[position], fair_share(gap, thread, threads),
              size_of(result_.dtype()));
    row = std::max(row, next.end);
  }
}

void RaggedExchange::pull(const Frame& frame, int position, const std::vector<int>& sources,
                          int thread, int threads) const {
  const int64_t bytes = row_bytes(position);
  for (int64_t part = 0; part < parts_ && bytes > 0; ++part) {
    const int source = sources[part];
    for (int64_t j = 0; j < segments_ && source >= 0; ++j) {
      const Segment arriving = segment(frame, received_, position, part, j);
      const Range own = fair_share({0, arriving.length}, thread, threads);
      if (own.empty()) continue;
      std::memcpy(frame.at(result_[position].address, position) + (arriving.to + own.begin) * bytes,
                  frame.at(rows_[source].address, source) + (arriving.from + own.begin) * bytes,
                  own.size() * bytes);
    }
  }
}

int64_t RaggedExchange::bytes_received(const Frame& frame, int position) const {
  int64_t rows = 0;
  for (int64_t part = 0; part < parts_; ++part) {
    if (part == result_[position].box[1].begin) continue;
    for (int64_t j = 0; j < segments_; ++j) {
      rows += segment(frame, received_, position, part, j).length;
    }
  }
  return rows * row_bytes(position);
}

RemoteRaggedExchange::RemoteRaggedExchange(const RaggedExchange& exchange, int64_t number,
                                           Source source)
    : RemoteTransfer("all_to_all", source), exchange_(exchange), tag_(first_tag_of(number)) {
  const Mesh& mesh = exchange.layout_.mesh;
  // Receives are posted first. Each process then sends first to the one after it, so that they do
  // not all send to the same one. Within a lane, links are in the order of (sender, receiver).
  std::map<std::tuple<bool, int, int, int>, Link> links;
  for (int position : local_positions(mesh)) {
    const std::vector<int> peers = exchange.peers_of(position);
    for (int64_t part = 0; part < exchange.parts_; ++part) {
      const int peer = peers[part];
      if (is_local(mesh, peer)) continue;
      const int process = process_of(mesh.devices()[peer]);
      const int distance = (process - process_index() + process_count()) % process_count();
      links[{false, distance, peer, position}] = {position, part};
      links[{true, distance, position, peer}] = {position, part};
    }
  }
  for (const auto& [key, link] : links) {
    const bool is_incoming = !std::get<0>(key);
    const int process = (process_index() + std::get<1>(key)) % process_count();
    if (lanes_.empty() || lanes_.back().process != process ||
        lanes_.back().is_incoming != is_incoming) {
      lanes_.push_back({process, is_incoming});
    }
    lanes_.back().links.push_back(link);
  }
}

void RemoteRaggedExchange::begin(const Frame& frame) {
  is_new_ = true;
  for (Lane& lane : lanes_) {
    lane.messages.clear();
    lane.finished = 0;
    for (const Link& link : lane.links) list_messages(frame, lane, link);
  }
}

// Segments that follow each other in both stacks travel as one.
void RemoteRaggedExchange::list_messages(const Frame& frame, Lane& lane, const Link& link) const {
  const Shards& table = lane.is_incoming ? exchange_.received_ : exchange_.sent_;
  const Shards& stacks = lane.is_incoming ? exchange_.result_ : exchange_.rows_;
  const int64_t row_bytes = exchange_.row_bytes(link.position);
  const auto add = [&](const RaggedExchange::Segment& segment) {
    const int64_t begin = (lane.is_incoming ? segment.to : segment.from) * row_bytes;
    const int64_t end = begin + segment.length * row_bytes;
    for (int64_t at = begin; at < end; at += kMessageBytes) {
      lane.messages.push_back({frame.at(stacks[link.position].address, link.position) + at,
                               std::min(kMessageBytes, end - at)});
    }
  };
  RaggedExchange::Segment run;
  for (int64_t j = 0; j < exchange_.segments_; ++j) {
    const RaggedExchange::Segment next =
        exchange_.segment(frame, table, link.position, link.part, j);
    if (next.from == run.from + run.length && next.to == run.to + run.length) {
      run.length += next.length;
    } else if (next.length > 0) {
      add(std::exchange(run, next));
    }
  }
  add(run);
}

bool RemoteRaggedExchange::advance(Staging& /*staging*/) {
  bool has_moved = std::exchange(is_new_, false);
  for (Lane& lane : lanes_) has_moved |= advance(lane);
  return has_moved;
}

bool RemoteRaggedExchange::advance(Lane& lane) const {
  bool has_moved = false;
  for (; !lane.in_flight.empty() && transport().is_done(lane.in_flight.front()); ++lane.finished) {
    lane.in_flight.pop_front();
    has_moved = true;
  }
  while (lane.in_flight.size() <
         std::min(kMessagesInFlight, lane.messages.size() - lane.finished)) {
    const Message& message = lane.messages[lane.finished + lane.in_flight.size()];
    const Transport::Buffer buffer{message.data, 1, {message.bytes}, {1}};
    lane.in_flight.push_back(lane.is_incoming ? transport().receive(lane.process, tag_, buffer)
                                              : transport().send(lane.process, tag_, buffer));
    has_moved = true;
  }
  return has_moved;
}

bool RemoteRaggedExchange::is_finished() const {
  return std::ranges::all_of(
      lanes_, [](const Lane& lane) { return lane.finished == lane.messages.size(); });
}

std::vector<int> RemoteRaggedExchange::awaited_processes() const {
  std::set<int> processes;
  for (const Lane& lane : lanes_) {
    if (!lane.in_flight.empty()) processes.insert(lane.process);
  }
  return {processes.begin(), processes.end()};
}

}  // namespace shardwise::cpu
