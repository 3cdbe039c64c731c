#include "program/plan.h"

#include <mutex>
#include <optional>
#include <utility>

#include "program/cost.h"
#include "program/memory_use.h"
#include "program/pipeline/buffer_names.h"
#include "program/pipeline/memory.h"
#include "program/pipeline/stage_use.h"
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

// All that a Plan is asked, which a Program and a Pipeline each answer in their own way.
struct Plan::Data {
  Data(Target target, PortNames names, HeldTensors held)
      : target(std::move(target)), given_names(std::move(names)), held(std::move(held)) {}
  virtual ~Data() = default;

  virtual const std::vector<Program::Port>& inputs() const = 0;
  virtual const std::vector<Program::Port>& outputs() const = 0;
  virtual std::vector<int64_t> stage_peaks() const = 0;
  virtual double flops() const = 0;
  virtual double recomputed_flops() const = 0;
  virtual int64_t microbatches() const = 0;
  virtual const Traffic& traffic() const = 0;
  virtual double seconds() const = 0;
  virtual std::optional<Schedule> schedule() const { return std::nullopt; }
  virtual double idle_share() const { return 0; }
  virtual report::Facts facts() const = 0;

  const Rates& rates() const {
    return target.measured_rates != nullptr ? target.measured_rates() : target.rates;
  }

  Target target;
  PortNames given_names;
  HeldTensors held;
  Lazy<double> lazy_flops;
  Lazy<Traffic> lazy_traffic;
};

namespace {

// What both kinds of Plan do alike.
template <class Compiled>
class DataOf : public Plan::Data {
 public:
  DataOf(std::shared_ptr<const Compiled> compiled, Target target, PortNames names, HeldTensors held)
      : Data(std::move(target), std::move(names), std::move(held)),
        compiled_(std::move(compiled)) {}

  const std::vector<Program::Port>& inputs() const final { return compiled_->inputs; }
  const std::vector<Program::Port>& outputs() const final { return compiled_->outputs; }
  double recomputed_flops() const final { return compiled_->recomputed_flops; }
  int64_t microbatches() const final { return compiled_->microbatches; }

  double flops() const final {
    return lazy_flops.get([&] { return total_flops(*compiled_); });
  }

  const Traffic& traffic() const final {
    return lazy_traffic.get([&] { return traffic_of(*compiled_, names()); });
  }

 protected:
  PortNames names() const { return complete_names(*compiled_, given_names); }

  report::Facts common_facts() const {
    return {.mesh = compiled_->mesh,
            .inputs = inputs(),
            .outputs = outputs(),
            .names = names(),
            .rates = rates(),
            .flops = flops(),
            .recomputed_flops = recomputed_flops(),
            .microbatches = microbatches(),
            .traffic = traffic()};
  }

  std::shared_ptr<const Compiled> compiled_;
};

class ProgramData final : public DataOf<Program> {
 public:
  using DataOf::DataOf;

  std::vector<int64_t> stage_peaks() const override { return {peak_bytes(*compiled_, held)}; }
  double seconds() const override { return timeline().seconds; }

  report::Facts facts() const override {
    report::Facts facts = common_facts();
    facts.uncounted_loops = uncounted_loops(*compiled_);
    facts.timeline = timeline();
    facts.memory = memory_use(*compiled_, facts.names, held);
    facts.program = compiled_.get();
    return facts;
  }

 private:
  const Timeline& timeline() const {
    return timeline_.get([&] { return CostModel(rates()).simulate(*compiled_); });
  }

  Lazy<Timeline> timeline_;
};

class PipelineData final : public DataOf<Pipeline> {
 public:
  using DataOf::DataOf;

  std::vector<int64_t> stage_peaks() const override {
    return stage_peak_bytes(*compiled_, memory(), held);
  }
  double seconds() const override { return timeline().seconds; }
  std::optional<Schedule> schedule() const override { return compiled_->schedule; }
  double idle_share() const override { return timeline().idle_share(); }

  report::Facts facts() const override {
    report::Facts facts = common_facts();
    for (const Pipeline::Task& task : compiled_->tasks) {
      for (const Source& loop : uncounted_loops(*task.program))
        facts.uncounted_loops.push_back(loop);
    }
    StageUse use = stage_use(*compiled_, memory(), facts.names, held);
    facts.timeline = timeline_of(use);
    facts.memory = std::move(use.memory);
    facts.stages.emplace(
        report::StageFacts{*compiled_, costs(), timeline(), stage_peaks(), use.stage});
    return facts;
  }

 private:
  const PipelineMemory& memory() const {
    return memory_.get([&] { return memory_of(*compiled_); });
  }

  const PipelineCosts& costs() const {
    return costs_.get([&] { return costs_of(*compiled_, rates()); });
  }

  const PipelineTimeline& timeline() const {
    return timeline_.get([&] { return simulate(*compiled_, costs()); });
  }

  // The tasks of one stage, and the gaps around them.
  Timeline timeline_of(const StageUse& use) const {
    const PipelineTimeline& all = timeline();
    Timeline own{.seconds = all.seconds, .exchange_seconds = all.exchange_seconds};
    for (const int64_t step : use.runs) {
      own.steps.push_back({all.steps[step].begin});
      own.steps.push_back({all.steps[step].end, costs().exchanges[compiled_->steps[step].index]});
    }
    own.steps.push_back({all.seconds});
    return own;
  }

  Lazy<PipelineMemory> memory_;
  Lazy<PipelineCosts> costs_;
  Lazy<PipelineTimeline> timeline_;
};

}  // namespace

Plan make_plan(std::shared_ptr<const Program> program, const Target& target, PortNames names,
               HeldTensors held) {
  return Plan(
      std::make_shared<ProgramData>(std::move(program), target, std::move(names), std::move(held)));
}

Plan make_plan(std::shared_ptr<const Pipeline> pipeline, const Target& target, PortNames names,
               HeldTensors held) {
  return Plan(std::make_shared<PipelineData>(std::move(pipeline), target, std::move(names),
                                             std::move(held)));
}

std::string describe_largest_tensors(const Program& program, const PortNames& names,
                                     const HeldTensors& held) {
  return report::largest_tensors(memory_use(program, complete_names(program, names), held));
}

std::string describe_largest_tensors(const Pipeline& pipeline, const PortNames& names,
                                     const HeldTensors& held) {
  return report::largest_tensors(
      stage_use(pipeline, memory_of(pipeline), complete_names(pipeline, names), held).memory);
}

Plan::Plan(std::shared_ptr<const Data> data) : data_(std::move(data)) {}

int64_t Plan::peak_bytes() const { return std::ranges::max(data_->stage_peaks()); }
std::vector<int64_t> Plan::stage_peak_bytes() const { return data_->stage_peaks(); }
double Plan::flops() const { return data_->flops(); }
double Plan::recomputed_flops() const { return data_->recomputed_flops(); }
int64_t Plan::microbatches() const { return data_->microbatches(); }
int64_t Plan::bytes_exchanged() const { return data_->traffic().bytes; }
double Plan::estimated_seconds() const { return data_->seconds(); }
double Plan::idle_share() const { return data_->idle_share(); }
const std::vector<Collective>& Plan::collectives() const { return data_->traffic().collectives; }
std::vector<Sharding> Plan::input_shardings() const { return shardings_of(data_->inputs()); }
std::vector<Sharding> Plan::output_shardings() const { return shardings_of(data_->outputs()); }

std::string Plan::schedule() const {
  const std::optional<Schedule> schedule = data_->schedule();
  return schedule ? std::string(name_of(*schedule)) : "";
}

std::string Plan::to_string() const { return report::to_text(data_->facts()); }
std::string Plan::to_json() const { return report::to_json(data_->facts()); }

std::string Plan::to_html(const PlanNotes& notes) const {
  return report::to_html(data_->facts(), notes);
}

}  // namespace shardwise
