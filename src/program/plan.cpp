#include "program/plan.h"

#include <mutex>
#include <optional>
#include <utility>

#include "program/cost.h"
#include "program/memory_use.h"
#include "program/pipeline/memory.h"
#include "program/pipeline/timeline.h"
#include "program/report/report.h"
#include "program/traffic.h"
#include "program/work.h"

namespace shardwise {
namespace {

// A value that the first thread to ask for it works out.
template <class T>
class Lazy {
 public:
  template <class F>
  const T& get(const F& make) const {
    const std::lock_guard lock(mutex_);
    if (!value_) value_ = make();
    return *value_;
  }

 private:
  mutable std::mutex mutex_;
  mutable std::optional<T> value_;
};

std::vector<Sharding> shardings_of(const std::vector<Program::Port>& ports) {
  std::vector<Sharding> shardings;
  shardings.reserve(ports.size());
  for (const Program::Port& port : ports) shardings.emplace_back(port.layout);
  return shardings;
}

}  // namespace

struct Plan::Data {
  std::shared_ptr<const Program> program;
  std::shared_ptr<const Pipeline> pipeline;
  Target target;
  PortNames given_names;
  HeldTensors held;

  Lazy<double> lazy_flops;
  Lazy<Traffic> lazy_traffic;
  Lazy<Timeline> lazy_timeline;

  PortNames names() const { return complete_names(*program, given_names); }

  const Rates& rates() const {
    return target.measured_rates != nullptr ? target.measured_rates() : target.rates;
  }

  double flops() const {
    return lazy_flops.get([&] { return total_flops(*program); });
  }

  const Traffic& traffic() const {
    return lazy_traffic.get([&] { return traffic_of(*program, names()); });
  }

  const Timeline& timeline() const {
    return lazy_timeline.get([&] { return CostModel(rates()).simulate(*program); });
  }

  report::Facts facts() const {
    PortNames all = names();
    MemoryUse memory = memory_use(*program, all, held);
    return {*program, std::move(all), rates(), flops(), traffic(), timeline(), std::move(memory)};
  }
};

Plan make_plan(std::shared_ptr<const Program> program, const Target& target, PortNames names,
               HeldTensors held) {
  auto data = std::make_shared<Plan::Data>();
  data->program = std::move(program);
  data->target = target;
  data->given_names = std::move(names);
  data->held = std::move(held);
  return Plan(std::move(data));
}

Plan make_plan(std::shared_ptr<const Pipeline> pipeline, const Target& target, PortNames names,
               HeldTensors held) {
  auto data = std::make_shared<Plan::Data>();
  data->program = pipeline->tasks.at(0).program;
  data->pipeline = std::move(pipeline);
  data->target = target;
  data->given_names = std::move(names);
  data->held = std::move(held);
  return Plan(std::move(data));
}

std::string describe_largest_tensors(const Pipeline&, const PortNames&, const HeldTensors&) {
  return "";
}

std::string Plan::schedule() const {
  return data_->pipeline && data_->pipeline->schedule
             ? std::string(name_of(*data_->pipeline->schedule))
             : "";
}
std::vector<int64_t> Plan::stage_peak_bytes() const {
  if (!data_->pipeline) return {shardwise::peak_bytes(*data_->program, data_->held)};
  return shardwise::stage_peak_bytes(*data_->pipeline, memory_of(*data_->pipeline), data_->held);
}
double Plan::idle_share() const {
  return data_->pipeline ? simulate(*data_->pipeline, data_->rates()).idle_share() : 0;
}

std::string describe_largest_tensors(const Program& program, const PortNames& names,
                                     const HeldTensors& held) {
  return report::largest_tensors(memory_use(program, complete_names(program, names), held));
}

Plan::Plan(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

int64_t Plan::peak_bytes() const { return std::ranges::max(stage_peak_bytes()); }
double Plan::flops() const { return data_->flops(); }
double Plan::recomputed_flops() const {
  return data_->pipeline ? data_->pipeline->recomputed_flops : data_->program->recomputed_flops;
}
int64_t Plan::microbatches() const {
  return data_->pipeline ? data_->pipeline->microbatches : data_->program->microbatches;
}
int64_t Plan::bytes_exchanged() const { return data_->traffic().bytes; }
double Plan::estimated_seconds() const {
  return data_->pipeline ? simulate(*data_->pipeline, data_->rates()).seconds
                         : data_->timeline().seconds;
}
const std::vector<Collective>& Plan::collectives() const { return data_->traffic().collectives; }

std::vector<Sharding> Plan::input_shardings() const { return shardings_of(data_->program->inputs); }

std::vector<Sharding> Plan::output_shardings() const {
  return shardings_of(data_->program->outputs);
}

std::string Plan::to_string() const { return report::to_text(data_->facts()); }
std::string Plan::to_json() const { return report::to_json(data_->facts()); }

std::string Plan::to_html(const PlanNotes& notes) const {
  return report::to_html(data_->facts(), notes);
}

}  // namespace shardwise
