#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/hash.h"
#include "program/report/groups.h"
#include "program/report/report.h"
#include "program/report/wording.h"
#include "program/work.h"

// docs/reference/plans.md describes the format. Within a version, keys may only be added.
namespace shardwise::report {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kVersion = 1;

Json axes_of(const Mesh& mesh) {
  Json axes = Json::array();
  for (const Mesh::Axis& axis : mesh.shape()) {
    axes.push_back({{"name", axis.name}, {"size", axis.size}});
  }
  return axes;
}

// Lists each layout once, since one with cuts of its own is as long as the mesh.
class LayoutTable {
 public:
  size_t index_of(const Layout& layout, const Shape& shape) {
    const auto [entry, is_new] =
        indices_.try_emplace(Hasher().add(shape).add(layout.hash()).digest(), indices_.size());
    if (is_new) entries_.push_back(describe(layout, shape));
    return entry->second;
  }

  const Json& entries() const { return entries_; }

 private:
  static Json describe(const Layout& layout, const Shape& shape) {
    Json dims = Json::array();
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      const Cuts& cuts = layout.dims[dim];
      Json ranges;
      if (cuts != Cuts::even(layout.mesh, cuts.axes(), shape[dim])) {
        for (const Range& part : cuts.parts()) ranges.push_back({part.begin, part.end});
      }
      dims.push_back(
          {{"length", shape[dim]}, {"axes", axis_names(layout.mesh, cuts)}, {"ranges", ranges}});
    }
    return {{"mesh", axes_of(layout.mesh)}, {"dims", dims}};
  }

  std::unordered_map<Digest, size_t, DigestHash> indices_;
  Json entries_ = Json::array();
};

Json tensor_of(const std::string& name, const TensorType& type) {
  return {{"name", name}, {"dtype", name_of(type.dtype)}, {"shape", type.shape}};
}

Json ports_of(const std::vector<Program::Port>& ports, const std::vector<std::string>& names,
              LayoutTable& layouts) {
  Json list = Json::array();
  for (size_t i = 0; i < ports.size(); ++i) {
    Json& entry = list.emplace_back(tensor_of(names[i], ports[i].type));
    entry["layout"] = layouts.index_of(ports[i].layout, ports[i].type.shape);
    if (const std::optional<int>& donor = ports[i].donor) entry["donor"] = *donor;
  }
  return list;
}

Json memory_of(const Facts& facts, LayoutTable& layouts) {
  const MemoryUse& memory = facts.memory;
  Json over_time = Json::array();
  for (size_t i = 0; i < memory.temporary_bytes.size(); ++i) {
    if (i > 0 && memory.temporary_bytes[i] == memory.temporary_bytes[i - 1]) continue;
    over_time.push_back({i == 0 ? 0 : facts.timeline.steps[i - 1].end, memory.temporary_bytes[i]});
  }
  Json at_peak = Json::array();
  for (const LiveTensor& tensor : memory.at_peak) {
    Json& entry = at_peak.emplace_back(tensor_of(tensor.name, tensor.type));
    entry["layout"] = layouts.index_of(tensor.layout, tensor.type.shape);
    entry["role"] = tensor.role;
    entry["bytes"] = tensor.bytes;
    entry["source"] = tensor.source;
  }
  return {{"device", memory.device},
          {"input_bytes", memory.input_bytes},
          {"output_bytes", memory.output_bytes},
          {"arena_bytes", memory.arena_bytes},
          {"gap_bytes", memory.gap_bytes},
          {"at_peak", std::move(at_peak)},
          {"temporaries_over_time", std::move(over_time)}};
}

Json collectives_of(const Traffic& traffic, LayoutTable& layouts) {
  Json list = Json::array();
  for (size_t i = 0; i < traffic.collectives.size(); ++i) {
    const Collective& collective = traffic.collectives[i];
    const Traffic::Detail& detail = traffic.details[i];
    const Shape& shape = detail.type().shape;
    list.push_back({{"kind", collective.kind},
                    {"axes", collective.axes},
                    {"bytes", collective.bytes},
                    {"source", collective.source},
                    {"reason", collective.reason},
                    {"trips", detail.trips},
                    {"tensor", tensor_of(detail.input, detail.type())},
                    {"from", layouts.index_of(detail.from(), shape)},
                    {"to", layouts.index_of(detail.to(), shape)}});
  }
  return list;
}

Json loops_of(const Program& program, const Timeline& timeline) {
  Json list = Json::array();
  for (size_t i = 0; i < program.instructions.size(); ++i) {
    const Instruction& instruction = program.instructions[i];
    if (!instruction.body) continue;
    const Timeline::Step& step = timeline.steps[i];
    const auto& fullest =
        std::ranges::max(instruction.body->classes, {}, &DeviceClass::arena_bytes);
    list.push_back({{"trips", trips_of(program.graph, instruction)},
                    {"estimated_seconds", step.end - (i == 0 ? 0 : timeline.steps[i - 1].end)},
                    {"exchange_seconds", step.exchange},
                    {"arena_bytes", fullest.arena_bytes}});
  }
  return list;
}

void add_stages(const Facts& facts, const StageFacts& stages, Json& plan) {
  const Pipeline& pipeline = stages.pipeline;
  plan["schedule"] = pipeline.schedule ? Json(name_of(*pipeline.schedule)) : Json();
  plan["idle_share"] = stages.timeline.idle_share();
  for (const StageRow& row : stage_rows(stages)) {
    plan["stages"].push_back({{"peak_bytes", row.peak_bytes},
                              {"busy_seconds", row.busy_seconds},
                              {"chunks", row.chunks}});
  }
  plan["memory"]["stage"] = stages.fullest;
  const auto add_to_ports = [&](Json& ports, const std::vector<int>& buffers) {
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (buffers[i] != Pipeline::kPacked) ports[i]["stage"] = pipeline.buffers[buffers[i]].stage;
    }
  };
  add_to_ports(plan["inputs"], pipeline.input_buffers);
  add_to_ports(plan["outputs"], pipeline.output_buffers);
  for (size_t i = 0; i < facts.traffic.details.size(); ++i) {
    const Traffic::Detail& detail = facts.traffic.details[i];
    Json& entry = plan["collectives"][i];
    entry["stage"] = detail.stage;
    if (detail.start == nullptr) entry["to_stage"] = pipeline.transfers[detail.transfer].to_stage;
  }
}

}  // namespace

std::string to_json(const Facts& facts) {
  LayoutTable layouts;
  Json plan = {{"format", "shardwise.plan"},
               {"version", kVersion},
               {"mesh", axes_of(facts.mesh)},
               {"peak_bytes", facts.memory.peak_bytes},
               {"flops", facts.flops},
               {"recomputed_flops", facts.recomputed_flops},
               {"microbatches", facts.microbatches},
               {"bytes_exchanged", facts.traffic.bytes},
               {"estimated_seconds", facts.timeline.seconds},
               {"exchange_seconds", facts.timeline.exchange_seconds}};
  plan["inputs"] = ports_of(facts.inputs, facts.names.inputs, layouts);
  plan["outputs"] = ports_of(facts.outputs, facts.names.outputs, layouts);
  plan["memory"] = memory_of(facts, layouts);
  plan["collectives"] = collectives_of(facts.traffic, layouts);
  if (facts.program != nullptr) {
    Json loops = loops_of(*facts.program, facts.timeline);
    if (!loops.empty()) plan["loops"] = std::move(loops);
  }
  for (const Source& source : facts.uncounted_loops) {
    plan["uncounted_loops"].push_back(source.to_string());
  }
  if (facts.stages) add_stages(facts, *facts.stages, plan);
  plan["layouts"] = layouts.entries();
  return plan.dump(-1, ' ', true, Json::error_handler_t::replace);
}

}  // namespace shardwise::report
