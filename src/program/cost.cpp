#include "program/cost.h"

#include <algorithm>
#include <cmath>

#include "base/dtype.h"
#include "base/hash.h"
#include "ir/grouped.h"
#include "program/ragged.h"
#include "program/work.h"

namespace shardwise {
namespace {

using Kind = Instruction::Kind;
using Device = ir::LocalSizes::Device;
using Heavy = ir::HeavyWork::Kind;

// What one device gets of the machine. Where devices share cores, that is a team of cores, or one
// core for several devices in turn. Any other device is a team of one.
struct Resources {
  double team = 1;
  double turns = 1;
  double bandwidth = 0;    // of memory, to one member of the team while all are busy
  double cache_bytes = 0;  // the size of a temporary that is still cached at its device's next step

  Resources(const Rates& rates, int devices) : bandwidth(rates.memory_bandwidth) {
    if (!rates.shares_cores()) return;
    const int64_t count = std::min(rates.cores.count, devices);
    const int64_t size = rates.cores.count / count;
    team = static_cast<double>(size);
    turns = static_cast<double>(ceil_div(devices, count));
    bandwidth =
        std::min(bandwidth, rates.cores.total_bandwidth / static_cast<double>(count * size));
    cache_bytes = rates.cores.cache_bytes * team / turns / 2;
  }
};

// The share of the tensor cores' peak that is left by tiles that are partly empty, and by
// multiprocessors that get no tile. The tile is fitted to the times that XLA's cost model tabulates
// for a B200.
double tile_efficiency(const ir::HeavyWork& matmul, int multiprocessors) {
  constexpr double kSide = 64;
  constexpr double kDepth = 4096;
  const double tiles = std::ceil(matmul.rows / kSide) * std::ceil(matmul.columns / kSide);
  const double filled = matmul.rows * matmul.columns / (tiles * kSide * kSide);
  const double busy = matmul.batch * tiles * std::ceil(matmul.depth / kDepth);
  return filled * std::min(busy / multiprocessors, 1.0);
}

double multiply_seconds(const Rates& rates, const Work& work) {
  if (work.heavy.multiply_adds == 0) return 0;
  double rate = rates.flops[work.heavy_dtype];
  if (work.heavy.kind == Heavy::Attention) {
    rate *= rates.heavy.attention_efficiency;
  } else if (work.heavy.kind == Heavy::Convolution) {
    rate *= rates.heavy.convolution_efficiency;
  } else if (rates.heavy.multiprocessors > 0 && is_half(work.heavy_dtype)) {
    // A matmul that is too thin for tiles runs on the ordinary cores.
    rate = std::max(rate * tile_efficiency(work.heavy, rates.heavy.multiprocessors),
                    rates.flops[DType::Float32]);
  }
  return 2 * work.heavy.multiply_adds / rate;
}

double arithmetic_seconds(const Rates& rates, const Work& work) {
  double others = 0;
  for (size_t i = 0; i < PerDType::kCount; ++i) {
    const auto dtype = static_cast<DType>(i);
    if (work.operations[dtype] > 0) others += work.operations[dtype] / rates.operations[dtype];
  }
  // A core does both with the same units, whereas an accelerator's matrix units work alongside.
  const double multiplies = multiply_seconds(rates, work);
  return rates.shares_cores() ? multiplies + others : std::max(multiplies, others);
}

// The roofline: arithmetic and memory traffic go on together, except for what a heavy kernel
// exposes.
double work_seconds(const Rates& rates, const Resources& resources, const Work& work) {
  using enum Rates::HeavyKernels::Exposed;
  double traffic = (work.bytes - work.cached_bytes) / resources.bandwidth;
  if (work.cached_bytes > 0) traffic += work.cached_bytes / rates.cores.cache_bandwidth;
  if (work.heavy.kind == Heavy::Convolution) traffic *= rates.heavy.convolution_passes;
  double exposed = 0;
  if (work.heavy.kind != Heavy::None && rates.heavy.exposed != Nothing) {
    exposed = rates.heavy.exposed == Results ? work.written_bytes / resources.bandwidth : traffic;
  }
  return std::max(arithmetic_seconds(rates, work), traffic - exposed) + exposed;
}

double kernel_seconds(const Rates& rates, const ir::Graph& graph, const Instruction& instruction) {
  const ir::ValueId first =
      instruction.operands.empty() ? instruction.results[0] : instruction.operands[0];
  const Resources resources(rates, graph.layout(first).mesh.size());
  const auto alone = [&](Device device) {
    return work_seconds(rates, resources,
                        work_of({graph, device}, instruction, resources.cache_bytes));
  };
  double time = alone(Device::Busiest);
  if (resources.turns > 1) time = std::max(time, resources.turns * alone(Device::Average));
  return resources.turns * rates.step_latency + time / resources.team;
}

// Devices that share cores exchange by reading each other's memory.
double shared_memory_seconds(const Rates& rates, const Exchange& exchange, DType dtype) {
  const Mesh& mesh = exchange.from.mesh;
  const Resources resources(rates, mesh.size());
  const auto count = [&](AxisSet axes) {
    return static_cast<double>(part_count(mesh, axes_in(axes)));
  };
  const auto written = static_cast<double>(exchange.to.largest_box() * size_of(dtype));
  double read = written * count(exchange.reduced);
  double phases = 1;
  if (exchange.has_second_phase()) {
    const double shares = count(exchange.reduced & ~exchange.to.axis_set());
    read = (read + written * (shares - 1)) / shares;
    phases = 2;
  }
  // What is read comes from other cores, which is no faster than from memory.
  const double writing = written / (written <= resources.cache_bytes ? rates.cores.cache_bandwidth
                                                                     : resources.bandwidth);
  return phases * rates.intra_host_latency +
         resources.turns *
             (rates.step_latency + (read / resources.bandwidth + writing) / resources.team);
}

// An exchange with run-time counts takes as long as if all stacks were as full as the busiest.
Exchange slowest_exchange_of(const ir::Graph& graph, const ir::Node& node) {
  return node.is(ir::ops::ragged_exchange) ? even_all_to_all(graph, node, Device::Busiest)
                                           : exchange_of(graph, node);
}

// What a kernel loses for each second that it runs beside an exchange, which on a GPU is a kernel
// too.
double exchange_drag(const Rates& rates) {
  constexpr double kMultiprocessorsTaken = 20;
  return rates.heavy.multiprocessors > 0 ? kMultiprocessorsTaken / rates.heavy.multiprocessors : 0;
}

double rounds(double devices) { return std::ceil(std::log2(devices)); }

}  // namespace

double copy_seconds(const Rates& rates, double bytes) {
  return rates.step_latency + 2 * bytes / rates.memory_bandwidth;
}

double CostModel::seconds(const ir::Graph& graph, const Instruction& instruction) {
  if (instruction.kind == Kind::Repeat) {
    return static_cast<double>(trips_of(graph, instruction)) * simulate(*instruction.body).seconds;
  }
  if (instruction.kind == Kind::Kernel || instruction.kind == Kind::Fused) {
    return kernel_seconds(rates_, graph, instruction);
  }
  return seconds(slowest_exchange_of(graph, graph.node(instruction.nodes[0])),
                 graph.dtype(instruction.results[0]));
}

double CostModel::seconds(const Exchange& exchange, DType dtype) {
  if (rates_.shares_cores()) return shared_memory_seconds(rates_, exchange, dtype);
  return Links().arrival_of(link_times(exchange), dtype, 0);
}

// The links within a host and those between hosts work side by side, since an exchange goes through
// its two levels in pieces. An exchange that is mostly latency slips past the large ones.
double CostModel::Links::arrival_of(const LinkTimes& times, DType dtype, double now) {
  const auto& [intra, inter] = times;
  const double latency = intra.latency + inter.latency;
  const double moving = std::max(intra.per_element_byte, inter.per_element_byte) * size_of(dtype);
  if (moving < latency) return small_free_ = std::max(now, small_free_) + latency + moving;
  const auto pass = [&](const LinkTime& link, double& free) {
    const double time = link.seconds(dtype);
    return time > 0 ? (free = std::max(now, free) + time) : now;
  };
  return std::max(pass(intra, intra_free_) + inter.latency,
                  pass(inter, inter_free_) + intra.latency);
}

double CostModel::Simulation::stall_at(const Instruction& wait) const {
  if (model_.rates_.shares_cores()) return 0;
  return std::max(arrivals_.at(wait.nodes[0]) - now_, 0.0);
}

Timeline::Step CostModel::Simulation::take_work(double seconds) {
  const double beside = std::clamp(links_.busy_until() - now_, 0.0, seconds);
  return {now_ += seconds + exchange_drag(model_.rates_) * beside};
}

Timeline::Step CostModel::Simulation::take(const Instruction& instruction) {
  const bool shares_cores = model_.rates_.shares_cores();
  if (instruction.kind == Kind::Repeat) {
    const Timeline body = model_.simulate(*instruction.body);
    const auto trips = static_cast<double>(trips_of(graph_, instruction));
    return {now_ += trips * body.seconds, trips * body.exchange_seconds};
  }
  if (instruction.kind == Kind::ExchangeWait) {
    const double stall = shares_cores ? model_.seconds(graph_, instruction) : stall_at(instruction);
    return {now_ += stall, stall};
  }
  if (instruction.kind != Kind::ExchangeStart)
    return take_work(model_.seconds(graph_, instruction));
  if (!shares_cores) {
    const ir::NodeId node = instruction.nodes[0];
    arrivals_[node] =
        links_.arrival_of(model_.link_times(slowest_exchange_of(graph_, graph_.node(node))),
                          graph_.dtype(instruction.results[0]), now_);
  }
  return {now_};
}

Timeline CostModel::simulate(const Program& program) {
  Timeline timeline;
  timeline.steps.reserve(program.instructions.size());
  Simulation simulation(*this, program.graph);
  for (const Instruction& instruction : program.instructions) {
    const Timeline::Step& step = timeline.steps.emplace_back(simulation.take(instruction));
    timeline.seconds = step.end;
    timeline.exchange_seconds += step.exchange;
  }
  return timeline;
}

const CostModel::LinkTimes& CostModel::link_times(const Exchange& exchange) {
  const auto [entry, is_new] = link_times_.try_emplace(hash_of(exchange));
  LinkTimes& times = entry->second;
  if (!is_new) return times;

  const Mesh& mesh = exchange.from.mesh;
  const auto add = [&](const DeviceGroup& group, double inside, double outside) {
    times.intra.per_element_byte += inside / rates_.intra_host;
    times.inter.per_element_byte += outside / rates_.inter_host;
    times.intra.latency += rounds(group.local) * rates_.intra_host_latency;
    times.inter.latency += rounds(group.hosts) * rates_.inter_host_latency;
  };
  // `sharers` devices of a host want the same elements, which come from all of the group alike.
  const auto add_spread_out = [&](const DeviceGroup& group, double elements, double sharers) {
    if (group.devices() <= 1) return;
    const double outside =
        elements * (group.devices() - group.local) / (group.devices() - 1) / sharers;
    add(group, elements - outside, outside);
  };

  const AxisSet kept = mesh == exchange.to.mesh ? exchange.to.axis_set() : ~AxisSet{0};
  const Route route = router_.route(exchange.from, exchange.to);
  const DeviceGroup& movers = group(mesh, route.axes);
  if (exchange.reduced != 0) {
    // A reduce-scatter, and then an all-gather among the devices that want the same box.
    const DeviceGroup& terms = group(mesh, exchange.reduced);
    const DeviceGroup& replicas = group(mesh, exchange.reduced & ~kept);
    const auto box = static_cast<double>(exchange.to.largest_box());
    const double share = box / replicas.devices();
    add(terms, share * terms.hosts * (terms.local - 1), share * (terms.hosts - 1));
    add_spread_out(replicas, box - share, replicas.local);
    add_spread_out(movers, route.lacking, 1);
  } else if ((route.axes & ~kept) != 0 || exchange.kind() == "all_to_all") {
    add_spread_out(movers, route.lacking, group(mesh, route.axes & ~kept).local);
  } else if (route.axes != 0) {
    // All comes from a few neighbours, and for some device those are on another host.
    const bool crosses = movers.hosts > 1;
    (crosses ? times.inter : times.intra) = {
        crosses ? rates_.inter_host_latency : rates_.intra_host_latency,
        route.lacking / (crosses ? rates_.inter_host : rates_.intra_host)};
  }
  return times;
}

const DeviceGroup& CostModel::group(const Mesh& mesh, AxisSet axes) {
  const auto [entry, is_new] = groups_.try_emplace(hash_combine(mesh.hash(), axes));
  if (is_new) entry->second = device_group_of(mesh, axes, rates_.devices_per_host, rates_.hosts);
  return entry->second;
}

}  // namespace shardwise
