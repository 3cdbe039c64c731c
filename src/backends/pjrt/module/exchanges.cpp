// An exchange becomes one of StableHLO's collectives if that moves little padding, or if it has so
// many partners that their number matters more. Any other sends exactly its pieces, in rounds of
// collective_permute.
#include <algorithm>
#include <numeric>
#include <optional>

#include "backends/pjrt/module/ops.h"

namespace shardwise::pjrt {
namespace {

// Padding may make a message this many times larger.
constexpr int64_t kMaxPadding = 2;

// Sending pieces takes a round or more for each partner. Among this many, a collective may pad a
// buffer to kMaxBufferPadding times the fullest device's shard, or to kSmallBufferBytes.
constexpr int64_t kManyPartners = 16;
constexpr int64_t kMaxBufferPadding = 4;
constexpr int64_t kSmallBufferBytes = int64_t{16} << 20;

// ---- Collectives

std::string groups_text(const Mesh& mesh, const std::vector<int>& axes) {
  const int64_t size = part_count(mesh, axes);
  Ints members;
  for (int position = 0; position < mesh.size(); ++position) {
    if (part_at(mesh, axes, position) != 0) continue;
    for (int64_t part = 0; part < size; ++part) {
      members.push_back(position_with_part(mesh, axes, position, part));
    }
  }
  return "replica_groups = " + matrix_text(members, size);
}

// A dimension in which further mesh axes cut each coarse part into `count` fine ones. A collective
// has each of those at the start of a block of one length.
struct Blocks {
  int64_t dim = 0;
  Cuts coarse;
  Cuts fine;
  std::vector<int> axes;
  int64_t count = 0;

  int64_t length() const { return fine.largest_part(); }
  const Range& whole_of(size_t part) const { return coarse.parts()[part / count]; }

  // Whether the fine parts tile the coarse ones.
  bool nest() const {
    int64_t next = 0;
    for (size_t part = 0; part < fine.parts().size(); ++part) {
      const Range& range = fine.parts()[part];
      if (part % count == 0) next = whole_of(part).begin;
      if (!range.empty() && range.begin != next) return false;
      next += range.size();
      if ((part + 1) % count == 0 && next - whole_of(part).begin != whole_of(part).size()) {
        return false;
      }
    }
    return true;
  }

  // Whether padding comes only after the last element of a coarse part.
  bool are_regular() const {
    for (size_t part = 0; part < fine.parts().size(); ++part) {
      const int64_t begin = whole_of(part).begin + static_cast<int64_t>(part % count) * length();
      if (!fine.parts()[part].empty() && fine.parts()[part].begin != begin) return false;
    }
    return true;
  }

  bool have_little_padding() const {
    const Ints sizes = fine.sizes();
    return std::ssize(sizes) * length() <= kMaxPadding * std::reduce(sizes.begin(), sizes.end());
  }

  // With each coarse part cut evenly.
  Blocks evened() const {
    const int64_t most = ceil_div(coarse.largest_part(), count);
    std::vector<Range> parts;
    for (size_t part = 0; part < fine.parts().size(); ++part) {
      const Range& whole = whole_of(part);
      const int64_t begin = whole.begin + static_cast<int64_t>(part % count) * most;
      parts.push_back({std::min(begin, whole.end), std::min(begin + most, whole.end)});
    }
    return {dim, coarse, Cuts(fine.axes(), std::move(parts)), axes, count};
  }
};

std::optional<Blocks> blocks_of(const Layout& coarse, const Layout& fine, int64_t dim) {
  const Cuts& wholes = coarse.dims[dim];
  const Cuts& parts = fine.dims[dim];
  const auto [shared, further] = std::mismatch(wholes.axes().begin(), wholes.axes().end(),
                                               parts.axes().begin(), parts.axes().end());
  if (shared != wholes.axes().end() || further == parts.axes().end()) return std::nullopt;
  const std::vector<int> axes(further, parts.axes().end());
  return Blocks{dim, wholes, parts, axes, part_count(fine.mesh, axes)};
}

// An exchange as collectives: an all_to_all, or else a reduce_scatter for each dimension that it
// splits, and an all_gather for each that it joins.
struct Collectives {
  std::vector<Blocks> joined;
  std::vector<Blocks> split;
  bool is_all_to_all = false;

  bool all(bool (Blocks::*test)() const) const {
    return std::ranges::all_of(joined, test) && std::ranges::all_of(split, test);
  }

  int64_t partners() const {
    int64_t count = 1;
    for (const Blocks& blocks : joined) count *= blocks.count;
    if (is_all_to_all) return count;
    for (const Blocks& blocks : split) count *= blocks.count;
    return count;
  }

  // The elements of the largest buffer, for an operand of that shape.
  int64_t largest_buffer(Shape shape) const {
    for (const Blocks& blocks : joined) shape[blocks.dim] = blocks.length();
    for (const Blocks& blocks : split) shape[blocks.dim] = blocks.count * blocks.length();
    const int64_t sent = element_count(shape);
    for (const Blocks& blocks : joined) shape[blocks.dim] = blocks.count * blocks.length();
    for (const Blocks& blocks : split) shape[blocks.dim] = blocks.length();
    return std::max(sent, element_count(shape));
  }
};

std::optional<Collectives> collectives_of(const Exchange& exchange) {
  const Layout& from = exchange.from;
  const Layout& to = exchange.to;
  if (from.mesh != to.mesh) return std::nullopt;
  Collectives found;
  AxisSet split_axes = 0;
  for (int64_t dim = 0; dim < std::ssize(from.dims); ++dim) {
    if (from.dims[dim] == to.dims[dim]) continue;
    if (const std::optional<Blocks> joined = blocks_of(to, from, dim)) {
      found.joined.push_back(*joined);
    } else if (const std::optional<Blocks> split = blocks_of(from, to, dim)) {
      found.split.push_back(*split);
      split_axes |= set_of(split->axes);
    } else {
      return std::nullopt;
    }
  }
  found.is_all_to_all = exchange.reduced == 0 && found.joined.size() == 1 &&
                        found.split.size() == 1 && found.joined[0].axes == found.split[0].axes;
  if (!found.is_all_to_all && split_axes != exchange.reduced) return std::nullopt;
  return found;
}

TensorType with_length(TensorType type, int64_t dim, int64_t length) {
  type.shape[dim] = length;
  return type;
}

// Where each fine part starts in the device's own coarse part: `count` numbers.
Val own_starts(Writer& writer, const Mesh& mesh, const Blocks& blocks) {
  Ints starts;
  for (size_t part = 0; part < blocks.fine.parts().size(); ++part) {
    starts.push_back(
        part % blocks.count == 0 ? 0 : starts.back() + blocks.fine.parts()[part - 1].size());
  }
  PerReplica first(mesh.size());
  for (int position = 0; position < mesh.size(); ++position) {
    first[position] = blocks.coarse.part_at(mesh, position) * blocks.count;
  }
  return window(table_of(writer, starts), {first}, {blocks.count});
}

// The device's coarse part, as blocks.
//
//   parts of 1, 3 and 2: abcdef -> a.. bcd ef.
Val as_blocks(const Val& x, const Mesh& mesh, const Blocks& blocks) {
  const int64_t length = blocks.count * blocks.length();
  if (blocks.are_regular()) return resized(x, with_length(x.type, blocks.dim, length).shape);
  const Shape grid = {blocks.count, blocks.length()};
  const Val places =
      broadcast(own_starts(*x.writer, mesh, blocks), grid, {0}) + iota(*x.writer, grid, 1);
  return take(x, blocks.dim, reshape(places, {length}));
}

// And back. An element moves by the padding in front of the last block that starts at or before it.
Val from_blocks(const Val& x, const Mesh& mesh, const Blocks& blocks) {
  const int64_t length = blocks.coarse.largest_part();
  if (blocks.are_regular()) return resized(x, with_length(x.type, blocks.dim, length).shape);
  Writer& writer = *x.writer;
  const Shape grid = {blocks.count, length};
  const Val starts = broadcast(own_starts(writer, mesh, blocks), grid, {0});
  const Val padding = iota(writer, grid, 0) * own_number(writer, {blocks.length()}, grid) - starts;
  const Val shifts =
      select(compare(starts, "LE", iota(writer, grid, 1)), padding, full_like(padding, 0));
  return take(x, blocks.dim, iota(writer, {length}, 0) + reduce(shifts, {0}, Reducer::Max));
}

// XLA lays a collective's dimension out first, and would do the same in all that is computed before
// and after it: in the activations of every layer, or in copies of a weight and its optimizer
// state.
Val kept_row_major(const Val& x) {
  return reshape(apply("optimization_barrier", reshape(x, {element_count(x.shape())})), x.shape());
}

Val kept_row_major(const Val& x, int64_t dim) {
  return element_count(Shape(x.shape().begin(), x.shape().begin() + dim)) > 1 ? kept_row_major(x)
                                                                              : x;
}

Val all_gather(const Val& x, const Mesh& mesh, const Blocks& joined) {
  const Val blocks = x.writer->emit(
      "all_gather", {kept_row_major(x, joined.dim)},
      with_length(x.type, joined.dim, joined.count * joined.length()),
      fmt::format("all_gather_dim = {} : i64, {}", joined.dim, groups_text(mesh, joined.axes)));
  return from_blocks(blocks, mesh, joined);
}

Val all_to_all(const Val& x, const Mesh& mesh, const Blocks& joined, const Blocks& split) {
  // Without a barrier XLA would simplify each block on its own, and refuse those that then differ.
  const Val sent = kept_row_major(as_blocks(x, mesh, split));
  const TensorType type = with_length(with_length(x.type, split.dim, split.length()), joined.dim,
                                      joined.count * joined.length());
  const Val received = x.writer->emit(
      "all_to_all", {sent}, type,
      fmt::format(
          "split_dimension = {} : i64, concat_dimension = {} : i64, split_count = {} : i64, {}",
          split.dim, joined.dim, split.count, groups_text(mesh, split.axes)));
  return from_blocks(kept_row_major(received, joined.dim), mesh, joined);
}

Val reduce_scatter(const Val& x, const Mesh& mesh, const Blocks& split, Reducer reducer) {
  const Val terms = as_blocks(x, mesh, split);
  const Val own = x.writer->emit(
      "reduce_scatter", {terms}, with_length(x.type, split.dim, split.length()),
      fmt::format("scatter_dimension = {} : i64, {}", split.dim, groups_text(mesh, split.axes)),
      combiner_region(*x.writer, x.dtype(), reducer));
  return kept_row_major(own, split.dim);
}

// ---- Piece by piece

// A box, which starts at `source` in the sender's block and at `target` in the receiver's. Blocks
// have a first dimension for the terms of a reduction.
struct Move {
  int sender = 0;
  int receiver = 0;
  Ints source;
  Ints target;
  Shape shape;
};

std::vector<Move> moves_of(const Exchange& exchange, const std::vector<int>& devices) {
  std::unordered_map<int, int> replica_of;
  for (int replica = 0; replica < std::ssize(devices); ++replica) {
    replica_of[devices[replica]] = replica;
  }
  std::vector<Move> moves;
  for (int position = 0; position < exchange.to.mesh.size(); ++position) {
    const Box wanted = exchange.to.box(position);
    for (const Piece& piece : exchange.pieces(position)) {
      for (int64_t term = 0; term < std::ssize(piece.sources); ++term) {
        const Box held = exchange.from.box(piece.sources[term]);
        Move move{replica_of[exchange.from.mesh.devices()[piece.sources[term]]],
                  replica_of[exchange.to.mesh.devices()[position]],
                  {0},
                  {term},
                  {1}};
        for (size_t dim = 0; dim < held.size(); ++dim) {
          move.source.push_back(piece.box[dim].begin - held[dim].begin);
          move.target.push_back(piece.box[dim].begin - wanted[dim].begin);
          move.shape.push_back(piece.box[dim].size());
        }
        moves.push_back(std::move(move));
      }
    }
  }
  return moves;
}

// Moves that share one message shape, and in which no replica sends or receives twice. A local
// round holds what replicas take from themselves.
struct Round {
  bool is_local = false;
  Shape shape;
  PerDim sources;
  PerDim targets;
  PerDim sizes;
  Ints pairs;

  Round(const Move& first, size_t replicas)
      : is_local(first.sender == first.receiver),
        shape(first.shape),
        sources(shape.size(), PerReplica(replicas, kAny)),
        targets(sources),
        sizes(shape.size(), PerReplica(replicas, 0)) {}

  bool has_room_for(const Move& move) const {
    if (is_local || move.sender == move.receiver) return is_local && move.sender == move.receiver;
    return sources[0][move.sender] == kAny && targets[0][move.receiver] == kAny &&
           element_count(shape) <= kMaxPadding * element_count(move.shape) &&
           std::equal(shape.begin(), shape.end(), move.shape.begin(), std::greater_equal());
  }

  void add(const Move& move) {
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      shape[dim] = std::max(shape[dim], move.shape[dim]);
      sources[dim][move.sender] = move.source[dim];
      targets[dim][move.receiver] = move.target[dim];
      sizes[dim][move.receiver] = move.shape[dim];
    }
    pairs.insert(pairs.end(), {move.sender, move.receiver});
  }
};

std::vector<Round> rounds_of(std::vector<Move> moves, int replicas) {
  // Equal pieces that go equally far never meet at a replica, and so fill whole rounds.
  const auto rank = [&](const Move& move) {
    return std::pair(-element_count(move.shape),
                     (move.receiver - move.sender + replicas) % replicas);
  };
  std::stable_sort(moves.begin(), moves.end(),
                   [&](const Move& a, const Move& b) { return rank(a) < rank(b); });
  std::vector<Round> rounds;
  for (const Move& move : moves) {
    const auto round = std::find_if(rounds.begin(), rounds.end(),
                                    [&](const Round& other) { return other.has_room_for(move); });
    (round != rounds.end() ? *round : rounds.emplace_back(move, replicas)).add(move);
  }
  return rounds;
}

Val send_pieces(const Val& x, const Exchange& exchange, const std::vector<int>& devices) {
  const auto stacked = [](Shape shape, int64_t terms) {
    shape.insert(shape.begin(), terms);
    return shape;
  };
  const int64_t terms = part_count(exchange.from.mesh, axes_in(exchange.reduced));
  const Val held = reshape(x, stacked(x.shape(), 1));
  Val result = full(*x.writer, {x.dtype(), stacked(padded_shape(exchange.to), terms)}, 0);
  for (const Round& round : rounds_of(moves_of(exchange, devices), std::ssize(devices))) {
    Val message = window(held, round.sources, round.shape);
    if (!round.is_local) {
      message = x.writer->emit("collective_permute", {message}, message.type,
                               "source_target_pairs = " + matrix_text(round.pairs, 2));
    }
    result = overwrite(result, message, round.targets, round.sizes, Ints(held.rank(), 1));
  }
  return reduce(result, {0}, exchange.reducer);
}

// ---- Choosing

Val run_collectives(Val x, const Collectives& collectives, const Exchange& exchange) {
  const Mesh& mesh = exchange.from.mesh;
  const auto& [joined, split, is_all_to_all] = collectives;
  if (is_all_to_all) return all_to_all(x, mesh, joined[0], split[0]);
  for (const Blocks& blocks : split) x = reduce_scatter(x, mesh, blocks, exchange.reducer);
  for (const Blocks& blocks : joined) x = all_gather(x, mesh, blocks);
  return x;
}

// `exchange` leaves no two devices with the same reduced box, unless its meshes differ.
Val redistribute(Val x, const Exchange& exchange, const std::vector<int>& devices) {
  std::optional<Collectives> found = collectives_of(exchange);
  if (found && found->all(&Blocks::nest) && found->all(&Blocks::have_little_padding)) {
    return run_collectives(x, *found, exchange);
  }
  if (!found || found->partners() < kManyPartners) return send_pieces(x, exchange, devices);

  const int64_t most =
      std::max(kMaxBufferPadding * std::max(exchange.from.largest_box(), exchange.to.largest_box()),
               kSmallBufferBytes / static_cast<int64_t>(size_of(x.dtype())));
  const auto fits = [&] { return found->largest_buffer(x.shape()) <= most; };
  const bool is_skewed = !fits();

  // Cuts that do not suit are evened out before or after, which takes few partners.
  Exchange even = exchange;
  const auto even_out = [&](std::vector<Blocks>& all, Layout& layout) {
    for (Blocks& blocks : all) {
      if (blocks.nest() && !is_skewed) continue;
      blocks = blocks.evened();
      layout.dims[blocks.dim] = blocks.fine;
    }
  };
  even_out(found->joined, even.from);
  even_out(found->split, even.to);
  // Pieces are taken from finished values alone, whose parts tile the tensor.
  const auto tiles = [&](const Blocks& joined) {
    return joined.coarse.tiles(exchange.from.dims[joined.dim].parts().back().end);
  };
  if (!fits() || (even.from != exchange.from && exchange.reduced != 0) ||
      (even.to != exchange.to && !std::ranges::all_of(found->joined, tiles))) {
    return send_pieces(x, exchange, devices);
  }
  if (even.from != exchange.from) x = send_pieces(x, {exchange.from, even.from}, devices);
  x = run_collectives(x, *found, exchange);
  return even.to == exchange.to ? x : send_pieces(x, {even.to, exchange.to}, devices);
}

Val reduce_terms(const Val& x, Exchange exchange, const std::vector<int>& devices) {
  const Mesh& mesh = exchange.from.mesh;
  const AxisSet shared = mesh == exchange.to.mesh ? exchange.reduced & ~exchange.to.axis_set() : 0;
  exchange.reduced &= ~shared;
  if (exchange.from.largest_box() < exchange.to.largest_box()) {
    return redistribute(all_reduce(x, mesh, shared, exchange.reducer), exchange, devices);
  }
  return all_reduce(redistribute(x, exchange, devices), mesh, shared, exchange.reducer);
}

// Turns the bits of floats into integers in the same order, and back.
Val reordered(const Val& bits) {
  return select(compare(bits, "LT", 0), bits ^ bits_like(bits, highest_bits(bits.dtype())), bits);
}

}  // namespace

Val all_reduce(const Val& x, const Mesh& mesh, AxisSet axes, Reducer reducer) {
  if (part_count(mesh, axes_in(axes)) == 1) return x;
  return x.writer->emit("all_reduce", {x}, x.type, groups_text(mesh, axes_in(axes)),
                        combiner_region(*x.writer, x.dtype(), reducer));
}

Val all_to_all_rows(const Val& x, const Mesh& mesh, const std::vector<int>& axes) {
  return x.writer->emit(
      "all_to_all", {x}, x.type,
      fmt::format(
          "split_dimension = 0 : i64, concat_dimension = 0 : i64, split_count = {} : i64, {}",
          part_count(mesh, axes), groups_text(mesh, axes)));
}

// A collective's buffer is a copy wherever padding makes it differ from the shard.
int64_t exchange_scratch_bytes(const Exchange& exchange, DType dtype) {
  Exchange scattered = exchange;
  scattered.reduced &= exchange.to.axis_set();
  const std::optional<Collectives> found = collectives_of(scattered);
  if (!found) return 0;
  const auto is_copied = [](const Blocks& blocks) {
    return !blocks.are_regular() || blocks.count * blocks.length() != blocks.coarse.largest_part();
  };
  if (std::ranges::none_of(found->joined, is_copied) &&
      std::ranges::none_of(found->split, is_copied)) {
    return 0;
  }
  const int64_t fullest = std::max(exchange.from.largest_box(), exchange.to.largest_box());
  const int64_t buffer = found->largest_buffer(padded_shape(exchange.from));
  return (buffer <= kMaxBufferPadding * fullest ? buffer : fullest) * size_of(dtype);
}

// Collective libraries reduce no booleans or bits, and their extremes may drop NaN, so those
// reductions travel as integers.
Val write_exchange(const Val& x, const Exchange& exchange, const std::vector<int>& devices) {
  const DType dtype = x.dtype();
  const Reducer reducer = exchange.reducer;
  if (exchange.reduced == 0) return redistribute(x, exchange, devices);
  if (dtype == DType::Bool) {
    Exchange extreme = exchange;
    const bool needs_all = reducer == Reducer::Product || reducer == Reducer::Min;
    extreme.reducer = needs_all ? Reducer::Min : Reducer::Max;
    return convert(reduce_terms(convert(x, DType::UInt8), extreme, devices), dtype);
  }
  if (!is_float(dtype) || reducer == Reducer::Sum || reducer == Reducer::Product) {
    return reduce_terms(x, exchange, devices);
  }
  const Val bits = bitcast(x, signed_like(dtype));
  if (reducer == Reducer::Merge) return bitcast(reduce_terms(bits, exchange, devices), dtype);
  const uint64_t winner =
      reducer == Reducer::Max ? highest_bits(bits.dtype()) : lowest_bits(bits.dtype());
  const Val keys = select(compare(x, "NE", x), bits_like(bits, winner), reordered(bits));
  return bitcast(reordered(reduce_terms(keys, exchange, devices)), dtype);
}

}  // namespace shardwise::pjrt
