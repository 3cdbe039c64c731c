// An exchange becomes one of StableHLO's collectives if its cuts are regular enough for that to
// move little padding. Any other sends exactly its pieces, in rounds of collective_permute.
#include <algorithm>
#include <optional>

#include "backends/pjrt/module/ops.h"

namespace shardwise::pjrt {
namespace {

// Padding may make a message this many times larger.
constexpr int64_t kMaxPadding = 2;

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

// A dimension in which further mesh axes cut each part into blocks of one length.
struct Blocks {
  int64_t dim = 0;
  std::vector<int> axes;
  int64_t count = 0;
  int64_t length = 0;
};

std::optional<Blocks> blocks_of(const Layout& coarse, const Layout& fine, int64_t dim) {
  const Cuts& wholes = coarse.dims[dim];
  const Cuts& parts = fine.dims[dim];
  const auto [shared, further] = std::mismatch(wholes.axes().begin(), wholes.axes().end(),
                                               parts.axes().begin(), parts.axes().end());
  if (shared != wholes.axes().end() || further == parts.axes().end()) return std::nullopt;
  Blocks blocks{dim, {further, parts.axes().end()}, 0, parts.largest_part()};
  blocks.count = part_count(fine.mesh, blocks.axes);
  if (blocks.count * blocks.length < wholes.largest_part()) return std::nullopt;
  int64_t held = 0;
  for (int64_t part = 0; part < std::ssize(parts.parts()); ++part) {
    const Range& whole = wholes.parts()[part / blocks.count];
    const int64_t begin = whole.begin + part % blocks.count * blocks.length;
    const Range block = intersect(whole, {begin, begin + blocks.length});
    const Range& actual = parts.parts()[part];
    if (block != actual && !(block.empty() && actual.empty())) return std::nullopt;
    held += block.size();
  }
  if (std::ssize(parts.parts()) * blocks.length > kMaxPadding * held) return std::nullopt;
  return blocks;
}

// How two layouts on one mesh differ, if they do only by blocks.
struct Difference {
  std::vector<Blocks> joined;
  std::vector<Blocks> split;
};

std::optional<Difference> difference_of(const Layout& from, const Layout& to) {
  Difference difference;
  for (int64_t dim = 0; dim < std::ssize(from.dims); ++dim) {
    if (from.dims[dim] == to.dims[dim]) continue;
    if (const std::optional<Blocks> joined = blocks_of(to, from, dim)) {
      difference.joined.push_back(*joined);
    } else if (const std::optional<Blocks> split = blocks_of(from, to, dim)) {
      difference.split.push_back(*split);
    } else {
      return std::nullopt;
    }
  }
  return difference;
}

TensorType with_length(TensorType type, int64_t dim, int64_t length) {
  type.shape[dim] = length;
  return type;
}

Val resized(const Val& x, const Shape& shape) { return window(x, PerDim(x.rank(), {0}), shape); }

Val in_whole_blocks(const Val& x, const Blocks& blocks) {
  return resized(x, with_length(x.type, blocks.dim, blocks.count * blocks.length).shape);
}

Val all_gather(const Val& x, const Mesh& mesh, const Blocks& joined) {
  return x.writer->emit(
      "all_gather", {x}, with_length(x.type, joined.dim, joined.count * joined.length),
      fmt::format("all_gather_dim = {} : i64, {}", joined.dim, groups_text(mesh, joined.axes)));
}

Val all_to_all(const Val& x, const Mesh& mesh, const Blocks& joined, const Blocks& split) {
  // XLA would simplify each block on its own, and then refuse blocks that have come to differ.
  const Val whole = apply("optimization_barrier", in_whole_blocks(x, split));
  const TensorType type = with_length(with_length(x.type, split.dim, split.length), joined.dim,
                                      joined.count * joined.length);
  return x.writer->emit(
      "all_to_all", {whole}, type,
      fmt::format(
          "split_dimension = {} : i64, concat_dimension = {} : i64, split_count = {} : i64, {}",
          split.dim, joined.dim, split.count, groups_text(mesh, split.axes)));
}

Val reduce_scatter(const Val& x, const Mesh& mesh, const Blocks& split, Reducer reducer) {
  const Val terms = in_whole_blocks(x, split);
  return x.writer->emit(
      "reduce_scatter", {terms}, with_length(x.type, split.dim, split.length),
      fmt::format("scatter_dimension = {} : i64, {}", split.dim, groups_text(mesh, split.axes)),
      combiner_region(*x.writer, x.dtype(), reducer));
}

Val all_reduce(const Val& x, const Mesh& mesh, AxisSet axes, Reducer reducer) {
  if (part_count(mesh, axes_in(axes)) == 1) return x;
  return x.writer->emit("all_reduce", {x}, x.type, groups_text(mesh, axes_in(axes)),
                        combiner_region(*x.writer, x.dtype(), reducer));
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

// `exchange` leaves no two devices with the same reduced box, unless its meshes differ.
Val redistribute(Val x, const Exchange& exchange, const std::vector<int>& devices) {
  const Mesh& mesh = exchange.from.mesh;
  const std::optional<Difference> difference =
      mesh == exchange.to.mesh ? difference_of(exchange.from, exchange.to) : std::nullopt;
  if (!difference) return send_pieces(x, exchange, devices);
  const auto& [joined, split] = *difference;
  AxisSet split_axes = 0;
  for (const Blocks& blocks : split) split_axes |= set_of(blocks.axes);

  if (split_axes == exchange.reduced) {
    for (const Blocks& blocks : split) x = reduce_scatter(x, mesh, blocks, exchange.reducer);
    for (const Blocks& blocks : joined) x = all_gather(x, mesh, blocks);
  } else if (exchange.reduced == 0 && joined.size() == 1 && split.size() == 1 &&
             joined[0].axes == split[0].axes) {
    x = all_to_all(x, mesh, joined[0], split[0]);
  } else {
    return send_pieces(x, exchange, devices);
  }
  return resized(x, padded_shape(exchange.to));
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
