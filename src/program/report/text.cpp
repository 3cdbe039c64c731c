#include <fmt/format.h>

#include <algorithm>

#include "base/saturating.h"
#include "program/report/groups.h"
#include "program/report/report.h"
#include "program/report/wording.h"

namespace shardwise::report {
namespace {

constexpr size_t kTensorRows = 6;
constexpr size_t kCollectiveRows = 8;

using Row = std::vector<std::string>;

// Indented lines, the last without its break. The first column is aligned to the right.
std::string table(const std::vector<Row>& rows) {
  std::vector<size_t> widths;
  for (const Row& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t i = 0; i < row.size(); ++i) {
      if (i == 0 || i + 1 < row.size()) widths[i] = std::max(widths[i], row[i].size());
    }
  }
  std::string text;
  for (const Row& row : rows) {
    text += fmt::format("{}  {:>{}}", text.empty() ? "" : "\n", row[0], widths[0]);
    for (size_t i = 1; i < row.size(); ++i) {
      if (widths[i] > 0 || !row[i].empty()) text += fmt::format("  {:<{}}", row[i], widths[i]);
    }
    text.erase(text.find_last_not_of(' ') + 1);
  }
  return text;
}

// The first `limit` groups, and one row for the rest.
template <class Group, class MakeRow>
std::string ranking(const std::vector<Group>& groups, size_t limit, const MakeRow& make_row) {
  std::vector<Row> rows;
  int64_t other_count = 0;
  int64_t other_bytes = 0;
  for (const Group& group : groups) {
    if (rows.size() < limit) {
      rows.push_back(make_row(group));
    } else {
      other_count = saturating_add(other_count, group.count);
      other_bytes = saturating_add(other_bytes, group.bytes);
    }
  }
  if (other_count > 0) {
    rows.push_back({bytes_to_string(other_bytes), "in " + counted(other_count, "other")});
  }
  return table(rows);
}

std::string times(int64_t count, const std::string& what) {
  return count == 1 ? what : fmt::format("{} x {}", with_commas(count), what);
}

std::string largest_collectives(const Facts& facts) {
  return ranking(group_collectives(facts), kCollectiveRows, [](const CollectiveGroup& group) {
    return Row{bytes_to_string(group.bytes),
               times(group.count, group.first->kind),
               "over " + axes_to_string(group.first->axes),
               type_to_string(group.detail->type()),
               printable(without_folders(group.first->source)),
               group.names.to_string()};
  });
}

std::string stage_table(const StageFacts& stages) {
  std::vector<Row> rows;
  for (const StageRow& stage : stage_rows(stages)) {
    Row row = {bytes_to_string(stage.peak_bytes), fmt::format("stage {}", rows.size()),
               "busy for " + seconds_to_string(stage.busy_seconds)};
    if (stage.chunks.size() > 1)
      row.push_back(fmt::format("chunks {}", fmt::join(stage.chunks, ", ")));
    rows.push_back(std::move(row));
  }
  return table(rows);
}

}  // namespace

std::string largest_tensors(const MemoryUse& memory) {
  return ranking(group_tensors(memory), kTensorRows, [](const TensorGroup& group) {
    const LiveTensor& tensor = *group.first;
    const std::string source = printable(without_folders(tensor.source));
    return Row{bytes_to_string(group.bytes), times(group.count, std::string(tensor.role)),
               type_to_string(tensor.type), spec_to_string(tensor.layout),
               group.names.to_string() + (source.empty() ? "" : " at " + source)};
  });
}

std::string to_text(const Facts& facts) {
  const Mesh& mesh = facts.mesh;
  const MemoryUse& memory = facts.memory;
  std::string text = "Plan for " + counted(mesh.size(), "device");
  if (!mesh.shape().empty()) text += fmt::format(" ({})", mesh_to_string(mesh));
  text += fmt::format("\n  memory   {} per device: {} inputs, {} results, {} temporaries",
                      bytes_to_string(memory.peak_bytes), bytes_to_string(memory.input_bytes),
                      bytes_to_string(memory.output_bytes), bytes_to_string(memory.arena_bytes));
  text += fmt::format("\n  time     about {} for {}", seconds_to_string(facts.timeline.seconds),
                      flops_to_string(facts.flops));
  const bool moves = !facts.traffic.collectives.empty();
  if (moves) {
    text += fmt::format("; {} of it is spent on exchanges alone",
                        seconds_to_string(facts.timeline.exchange_seconds));
  }
  if (facts.recomputed_flops > 0) {
    text += fmt::format("\n  repeats  {} of that, to meet the memory limit",
                        flops_to_string(facts.recomputed_flops));
  }
  if (facts.microbatches > 1) {
    text += fmt::format("\n  batch    in {} microbatches", facts.microbatches);
  }
  if (facts.stages) {
    const std::optional<Schedule>& schedule = facts.stages->pipeline.schedule;
    text += fmt::format("\n  stages   {}{}, idle for {} of the time", facts.stages->peaks.size(),
                        schedule ? fmt::format(" on the {} schedule", name_of(*schedule)) : "",
                        share_to_string(facts.stages->timeline.idle_share()));
  }
  text += "\n  traffic  ";
  text += moves ? fmt::format("{} in {}", bytes_to_string(facts.traffic.bytes),
                              counted(std::ssize(facts.traffic.collectives), "collective"))
                : "none";
  if (const size_t loops = facts.uncounted_loops.size(); loops > 0) {
    text += fmt::format("\n  loops    {} of unknown length, counted as one trip each",
                        counted(static_cast<int64_t>(loops), "while loop"));
  }
  if (facts.stages) text += "\nStages, with their peaks per device:\n" + stage_table(*facts.stages);
  if (!memory.at_peak.empty()) {
    text += fmt::format("\nAt the peak, per device{}:\n{}",
                        facts.stages ? fmt::format(" of stage {}", facts.stages->fullest) : "",
                        largest_tensors(memory));
  }
  if (moves) text += "\nCollectives, over the whole mesh:\n" + largest_collectives(facts);
  return text;
}

}  // namespace shardwise::report
