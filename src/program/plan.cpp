#include "program/plan.h"

#include <fmt/core.h>

namespace shardwise {

struct Plan::Data {
  std::shared_ptr<const Program> program;
  Target target;
  PortNames names;
  std::vector<Collective> collectives;
};

namespace {

std::vector<Sharding> shardings_of(const std::vector<Program::Port>& ports) {
  std::vector<Sharding> shardings;
  shardings.reserve(ports.size());
  for (const Program::Port& port : ports) shardings.emplace_back(port.layout);
  return shardings;
}

}  // namespace

Plan make_plan(std::shared_ptr<const Program> program, const Target& target, PortNames names) {
  return Plan(
      std::make_shared<Plan::Data>(Plan::Data{std::move(program), target, std::move(names)}));
}

std::string describe_largest_tensors(const Program& program, const PortNames& /*names*/) {
  std::string text;
  for (const Program::Port& port : program.outputs) text += "  " + to_string(port.type.shape);
  return text;
}

Plan::Plan(std::shared_ptr<const Data> data) : data_(std::move(data)) {}
int64_t Plan::peak_bytes() const { return shardwise::peak_bytes(*data_->program); }
double Plan::flops() const { return 0; }
int64_t Plan::bytes_exchanged() const { return 0; }
double Plan::estimated_seconds() const { return 0; }
const std::vector<Collective>& Plan::collectives() const { return data_->collectives; }
std::vector<Sharding> Plan::input_shardings() const { return shardings_of(data_->program->inputs); }
std::vector<Sharding> Plan::output_shardings() const {
  return shardings_of(data_->program->outputs);
}
std::string Plan::to_string() const { return shardwise::to_string(*data_->program); }
std::string Plan::to_json() const { return "{}"; }
std::string Plan::to_html() const { return {}; }

}  // namespace shardwise
