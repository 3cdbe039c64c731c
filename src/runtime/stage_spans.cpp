#include "runtime/stage_spans.h"

#include <fmt/core.h>

#include <utility>

#include "mesh/stages.h"
#include "runtime/spans.h"

namespace shardwise {

void log_stage_span(const Pipeline& pipeline, const Pipeline::Step& step, const Source& source,
                    int64_t begin, int64_t end) {
  using Kind = Pipeline::Step::Kind;
  const auto log = [&](int stage, std::string name, const char* category) {
    const Span span{std::make_shared<Activity>(Activity{std::move(name), category, source}),
                    Span::kFirstStageRow + stage, begin, end};
    log_spans({&span, 1});
  };
  if (step.kind == Kind::Run) {
    const Pipeline::Task& task = pipeline.tasks[step.index];
    std::string name = name_of(pipeline, step);
    if (step.microbatch >= 0 && pipeline.chunks > stage_count(pipeline.mesh)) {
      name += fmt::format(", chunk {}", task.chunk);
    }
    return log(task.stage, std::move(name), "task");
  }
  const Pipeline::Transfer& transfer = pipeline.transfers[step.index];
  const int from = transfer.from_stage;
  const int to = transfer.to_stage;
  if (step.kind == Kind::Send) {
    log(to, fmt::format("{} from stage {}", name_of(pipeline, step), from), "exchange");
  } else {
    const bool arrives = step.kind == Kind::Arrival;
    log(arrives ? to : from, fmt::format("waiting for stage {}", arrives ? from : to), "wait");
  }
}

}  // namespace shardwise
