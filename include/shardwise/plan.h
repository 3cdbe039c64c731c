#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/sharding.h"

namespace shardwise {

// One exchange between devices.
struct Collective {
  // "all_reduce", "reduce_scatter", "all_gather", "all_to_all", "permute" or "exchange".
  std::string kind;
  std::vector<std::string> axes;  // of the mesh, along which data moves
  int64_t bytes = 0;              // that devices receive, over the whole mesh and all trips
  std::string source;             // the user's "file:line", if it is known
  std::string reason;             // free text
};

// What a plan's page shows beside the plan's own figures. All of it may be left out, and text is
// never read as HTML.
struct PlanNotes {
  struct Figure {
    std::string name, value, note;
  };
  struct MemoryPart {
    std::string name;
    int64_t bytes = 0;
  };

  std::string title;
  std::string description;
  std::optional<int64_t> memory_limit;  // the page draws it, and says whether the plan fits
  std::vector<Figure> figures;
  std::vector<MemoryPart> memory_parts;  // what the peak consists of
};

// What a compiled program will cost. A cheap value, which may be read from any thread. Counts of
// bytes stop at INT64_MAX.
class Plan {
 public:
  struct Data;
  explicit Plan(std::shared_ptr<const Data> data);

  // The most that any one device holds: inputs, results and temporaries, donated memory once.
  int64_t peak_bytes() const;

  // For the whole mesh; loops count every trip.
  double flops() const;
  int64_t bytes_exchanged() const;

  // The part of flops() that the compiler has added to meet the memory limit.
  double recomputed_flops() const;

  // In how many parts each device works through its rows of the batch.
  int64_t microbatches() const;

  // For a pipeline: the name of its schedule, the peak of each stage, and the share of the devices'
  // time that is spent waiting for another stage. Any other plan has no schedule, and one stage.
  std::string schedule() const;
  std::vector<int64_t> stage_peak_bytes() const;
  double idle_share() const;

  // For the CPU, the first call in a process measures the machine, in about 0.1 s.
  double estimated_seconds() const;

  // In the order in which they start.
  const std::vector<Collective>& collectives() const;

  // In the order of to_json(), which is the compiled graph's. Its Program has them by argument.
  std::vector<Sharding> input_shardings() const;
  std::vector<Sharding> output_shardings() const;

  std::string to_string() const;
  std::string to_json() const;
  std::string to_html(const PlanNotes& notes = {}) const;  // one page, which loads nothing else

 private:
  std::shared_ptr<const Data> data_;
};

}  // namespace shardwise
