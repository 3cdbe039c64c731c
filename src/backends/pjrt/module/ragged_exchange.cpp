// An exchange with run-time counts is a loop of all_to_alls of a fixed size. The segments from one
// stack to another are a stream of rows, and each trip moves the next chunk of every stream, until
// the longest in the copy has ended. What a stack sends to itself does not go through the loop.
//
// XLA's own ragged all-to-all is missing on the CPU, and on GPUs it refuses to run between hosts
// unless experimental flags are set.
#include <algorithm>

#include "backends/pjrt/module/ops.h"

namespace shardwise::pjrt {
namespace {

// Where a segment starts in the sender's rows and in the receiver's, and its length.
enum Field : int64_t { kFrom, kTo, kLength };

// The rows of a chunk. Four trips move evenly spread rows with an eighth to spare, so the two
// buffers are about a quarter of a stack each. A small exchange takes fewer trips.
int64_t chunk_rows(const ir::Graph& graph, const ir::Node& node) {
  constexpr int64_t kSmallBufferBytes = int64_t{256} << 10;
  const Shape& base = graph.shape(node.results[0]);
  const int64_t rows = std::min(base[2], graph.shape(node.operands[1])[2]);
  const int64_t row_bytes =
      graph.layout(node.results[0]).dims[3].largest_part() * size_of(graph.dtype(node.results[0]));
  const int64_t small = kSmallBufferBytes / std::max<int64_t>(base[1] * row_bytes, 1);
  return std::min(base[2], std::max(ceil_div(9 * rows, 32 * base[1]), small));
}

// One field of a device's table, as (parts, segments).
Val field_of(const Val& table, Field field) {
  const Shape& shape = table.shape();
  return reshape(slice(table, {0, 0, 0, 0, field}, {1, 1, shape[2], shape[3], 1}),
                 {shape[2], shape[3]});
}

// Maps `places`, of shape (parts, count). One that lies in a segment, counted from `begins`, goes
// to the same row counted from `starts`. Any other gives -1.
Val mapped(const Val& places, const Val& begins, const Val& lengths, const Val& starts) {
  const Shape shape = {places.shape()[0], places.shape()[1], lengths.shape()[1]};
  const auto spread = [&](const Val& x) { return broadcast(x, shape, {0, 2}); };
  const Val within = broadcast(places, shape, {0, 1}) - spread(begins);
  const Val is_inside = compare(within, "GE", 0) & compare(within, "LT", spread(lengths));
  return reduce(select(is_inside, spread(starts) + within, full_like(within, -1)), {2},
                Reducer::Max);
}

// `base`, with the segments that the stack sends to itself.
Val with_own_segments(const Val& base, const Val& rows, const Val& table, const Val& is_own) {
  const auto own = [&](Field field) {
    const Val all = field_of(table, field);
    return reshape(reduce(select(is_own, all, full_like(all, 0)), {0}, Reducer::Sum),
                   {1, all.shape()[1]});
  };
  const int64_t count = base.shape()[0];
  const Val sources = reshape(
      mapped(iota(*base.writer, {1, count}, 1), own(kTo), own(kLength), own(kFrom)), {count});
  return select(broadcast(compare(sources, "GE", 0), base.shape(), {0}), take(rows, 0, sources),
                base);
}

// One end of a device's streams.
struct Streams {
  Streams(const Val& table, Field end, const Val& is_own) : starts(field_of(table, end)) {
    lengths = select(is_own, full_like(starts, 0), field_of(table, kLength));
    begins = running_sums(lengths) - lengths;
  }

  // The row of the stack at each place of a chunk, or -1 after a stream's end.
  Val rows_at(const Val& places) const {
    return reshape(mapped(places, begins, lengths, starts), {element_count(places.shape())});
  }

  Val starts;
  Val lengths;
  Val begins;  // within the stream
};

}  // namespace

Val write_ragged_exchange(const Step& step) {
  Writer& writer = step.writer;
  const Shape& shape = step.operands[0].shape();
  const Val& table = step.operands[2];
  if (element_count(step.operands[1].shape()) == 0 || element_count(table.shape()) == 0) {
    return step.operands[0];
  }
  const Shape segments = {table.shape()[2], table.shape()[3]};
  const int64_t parts = segments[0];
  const Val is_own = compare(iota(writer, segments, 0), "EQ",
                             own_number(writer, begins_of(step.to(), 1), segments));
  const Val rows = reshape(step.operands[1], {step.operands[1].shape()[2], shape[3]});
  const Val base =
      with_own_segments(reshape(step.operands[0], {shape[2], shape[3]}), rows, table, is_own);
  if (parts == 1) return reshape(base, shape);

  const Streams sent(table, kFrom, is_own);
  const Streams received(step.operands[3], kTo, is_own);
  const Mesh& mesh = step.to().mesh;
  const Cuts& cuts = step.to().dims[1];
  const int64_t chunk = chunk_rows(step.graph, step.node);
  const auto move = [&](const Val& trip, const Vals& carried) {
    const Shape chunks = {parts, chunk};
    const Val places =
        iota(writer, chunks, 1) + broadcast(trip * own_number(writer, {chunk}), chunks);
    const Val arrived = all_to_all_rows(take(rows, 0, sent.rows_at(places)), mesh, cuts.axes());
    return Vals{put_rows(carried[0], received.rows_at(places), arrived)};
  };
  if (chunk == shape[2]) return reshape(move(own_number(writer, {0}), {base})[0], shape);

  const Val longest = reduce(reduce(sent.lengths, {1}, Reducer::Sum), {0}, Reducer::Max);
  const Val own_trips = (longest + own_number(writer, {chunk - 1})) / own_number(writer, {chunk});
  // An accelerator that emulates int64 cannot reduce it to a maximum.
  const Val trips =
      all_reduce(convert(own_trips, DType::Int32), mesh, cuts.axis_set(), Reducer::Max);
  return reshape(counted_loop(convert(trips, DType::Int64), {base}, move)[0], shape);
}

int64_t ragged_exchange_scratch_bytes(const ir::Graph& graph, const ir::Node& node) {
  const int64_t parts = graph.shape(node.results[0])[1];
  if (parts == 1) return 0;
  return 2 * parts * chunk_rows(graph, node) *
         graph.layout(node.results[0]).dims[3].largest_part() *
         size_of(graph.dtype(node.results[0]));
}

}  // namespace shardwise::pjrt
