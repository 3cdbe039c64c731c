#include <cstdio>
#include <set>

#include "base/error.h"
#include "ir/batch.h"
#include "transforms/jit/trace_cache.h"

namespace shardwise {
namespace {

std::vector<int> sorted_donors(const std::vector<int>& donate) {
  const std::set<int> donors(donate.begin(), donate.end());
  if (!donors.empty() && *donors.begin() < 0) {
    fail<ShapeError>("jit: `donate` names argument {}. Count them from 0.", *donors.begin());
  }
  return {donors.begin(), donors.end()};
}

void print_warning(const std::string& text) { std::fprintf(stderr, "%s\n", text.c_str()); }

}  // namespace

struct Jitted::State {
  TensorFunction f;
  std::vector<int> donors;
  int batch_arguments = 1;
  TraceCache cache;

  TraceCache::Traced trace(const std::vector<Tensor>& tensors) const {
    if (!donors.empty() && donors.back() >= std::ssize(tensors)) {
      fail<ShapeError>("jit: `donate` names argument {}, but there are {}. Count them from 0.",
                       donors.back(), tensors.size());
    }
    std::vector<std::string> names(tensors.size());
    std::vector<TraceCache::Argument> arguments(tensors.size());
    std::vector<int> batch;
    for (int i = 0; i < std::ssize(tensors); ++i) {
      if (std::ssize(tensors) - i <= batch_arguments) batch.push_back(i);
      arguments[i].name = names[i] = fmt::format("arguments[{}]", i);
    }
    return {std::make_shared<const Trace>(f, tensors, donors, batch, names, cache.context()),
            arguments};
  }
};

Jitted::Jitted(TensorFunction f, JitOptions options) {
  JitContext context{.automatic = std::move(options.automatic)};
  if (options.memory_limit) context.fitting.memory_limit = options.memory_limit->bytes();
  if (options.microbatches)
    context.fitting.microbatches = options.microbatches->count().value_or(ir::kFastestCount);
  if (options.schedule) context.fitting.schedule = schedule_named(*options.schedule);
  state_.reset(new State{std::move(f), sorted_donors(options.donate), options.batch_arguments,
                         TraceCache("the function", std::move(context), print_warning)});
}

std::vector<Tensor> Jitted::operator()(const std::vector<Tensor>& arguments) const {
  const auto entry =
      state_->cache.for_call(arguments, {}, [&] { return state_->trace(arguments); });
  if (entry.trace) return entry.trace->run(arguments);
  // The function gets clones, so that it cannot change the caller's tensors.
  std::vector<Tensor> clones;
  clones.reserve(arguments.size());
  for (const Tensor& argument : arguments) clones.push_back(argument.clone());
  return state_->f(clones);
}

struct Jitted::Program::Data {
  std::shared_ptr<const Trace> trace;
  Staged staged;
};

Jitted::Program Jitted::compile(const std::vector<Tensor>& arguments) const {
  const auto trace =
      state_->cache.for_compile(arguments, {}, [&] { return state_->trace(arguments); }).trace;
  return Program(std::make_shared<Program::Data>(Program::Data{trace, trace->compile(arguments)}));
}

std::vector<Tensor> Jitted::Program::operator()(const std::vector<Tensor>& arguments) const {
  return data_->trace->run_staged(data_->staged, arguments);
}

const Plan& Jitted::Program::plan() const { return data_->staged.plan; }

std::string Jitted::Program::to_stablehlo() const { return data_->staged.compiled->to_stablehlo(); }

int64_t Jitted::Program::vendor_peak_bytes() const {
  return data_->staged.compiled->vendor_peak_bytes();
}

const std::vector<Sharding>& Jitted::Program::input_shardings() const {
  return data_->staged.arguments;
}

const std::vector<Sharding>& Jitted::Program::output_shardings() const {
  return data_->staged.results;
}

Jitted jit(TensorFunction f, JitOptions options) {
  return Jitted(std::move(f), std::move(options));
}

}  // namespace shardwise
