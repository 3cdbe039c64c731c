#pragma once

#include <algorithm>
#include <cstdint>
#include <unordered_map>
#include <utility>
#include <vector>

#include "program/program.h"
#include "program/rates.h"
#include "program/route.h"

namespace shardwise {

// When the instructions of a Program run.
struct Timeline {
  struct Step {
    double end = 0;       // in seconds; it begins when the one before it ends
    double exchange = 0;  // the part of it in which devices do nothing but exchange
  };

  std::vector<Step> steps;  // by instruction
  double seconds = 0;
  double exchange_seconds = 0;
};

// The time that one device takes to copy that many bytes within its memory.
double copy_seconds(const Rates& rates, double bytes);

// The one model of time. Plans, the overlap pass, the search and the CPU backend's choice of
// threads all ask it, and machines differ only in their Rates. It remembers the exchanges that it
// has worked out, so one model should serve a whole Program.
//
// A kernel takes as long as its arithmetic or its memory traffic, whichever is slower. An exchange
// takes as long as its busiest receiver needs. One that spans hosts goes in two levels: terms are
// reduced inside a host before they leave it, and what several of a host's devices gather arrives
// once.
class CostModel {
 public:
  explicit CostModel(Rates rates) : rates_(std::move(rates)) {}

  // The time on the slowest device. Either half of an exchange gives the time of the whole
  // exchange, and a Repeat gives that of all its trips.
  double seconds(const ir::Graph& graph, const Instruction& instruction);

  // The time of an exchange by itself, with nothing else on the links.
  double seconds(const Exchange& exchange, DType dtype);

  const Rates& rates() const { return rates_; }
  Router& router() { return router_; }

  // Follows the schedule. Unless devices share cores, an exchange goes on beside the work between
  // its start and its wait, once the links that it needs are free, and slows that work a little.
  Timeline simulate(const Program& program);

  class Simulation;

 private:
  // How long an exchange occupies the links within a host, or those between hosts.
  struct LinkTime {
    double latency = 0;
    double per_element_byte = 0;

    double seconds(DType dtype) const { return latency + per_element_byte * size_of(dtype); }
  };
  struct LinkTimes {
    LinkTime intra;
    LinkTime inter;
  };

  // The queues of one device's exchanges.
  class Links {
   public:
    // Queues an exchange that starts now.
    double arrival_of(const LinkTimes& times, DType dtype, double now);
    double busy_until() const { return std::max(intra_free_, inter_free_); }

   private:
    double intra_free_ = 0;
    double inter_free_ = 0;
    double small_free_ = 0;
  };

  const LinkTimes& link_times(const Exchange& exchange);
  const DeviceGroup& group(const Mesh& mesh, AxisSet axes);

  Rates rates_;
  Router router_;
  std::unordered_map<uint64_t, LinkTimes> link_times_;
  std::unordered_map<uint64_t, DeviceGroup> groups_;
};

// What `simulate` does, one instruction at a time.
class CostModel::Simulation {
 public:
  Simulation(CostModel& model, const ir::Graph& graph) : model_(model), graph_(graph) {}

  // How long that wait would hold the devices up now. It is zero where they share cores, since no
  // later place would make it shorter.
  double stall_at(const Instruction& wait) const;

  Timeline::Step take(const Instruction& instruction);

  // The same for work whose time by itself is known.
  Timeline::Step take_work(double seconds);

 private:
  CostModel& model_;
  const ir::Graph& graph_;
  double now_ = 0;
  Links links_;
  std::unordered_map<ir::NodeId, double> arrivals_;
};

}  // namespace shardwise
