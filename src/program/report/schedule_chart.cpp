#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "program/report/pictures.h"
#include "program/report/plot.h"
#include "program/report/wording.h"

namespace shardwise::report {
namespace {

using namespace plot;

constexpr size_t kKinds = kTaskStyles.size();

// More tasks than this are drawn as shares of time, in about as many cells over all rows.
constexpr int64_t kMostTasks = 1000;
constexpr int kCells = 4000;

constexpr double kPixelsPerDigit = 7;

struct Run {
  const Pipeline::Step* step = nullptr;
  size_t kind = 0;
  double begin = 0;  // in pixels from the plot's left edge
  double end = 0;
};

std::string draw_tasks(const Pipeline& pipeline, const std::vector<Run>& runs, int top,
                       int height) {
  std::string svg;
  for (const Run& run : runs) {
    const double width = run.end - run.begin;
    const int chunk = pipeline.tasks[run.step->index].chunk;
    svg += fmt::format(
        R"(<rect class="{}" x="{:.1f}" y="{}" width="{:.1f}" height="{}"><title>{}{}</title></rect>)",
        kTaskStyles[run.kind], kLeft + run.begin, top, width > 3 ? width - 0.7 : width, height,
        name_of(pipeline, *run.step),
        run.step->microbatch < 0 ? "" : fmt::format(", chunk {}", chunk));
    const std::string number = std::to_string(run.step->microbatch);
    if (run.step->microbatch < 0 || height < 14 ||
        width < kPixelsPerDigit * static_cast<double>(number.size()) + 2) {
      continue;
    }
    svg += fmt::format(R"(<text x="{:.1f}" y="{}">{}</text>)", kLeft + run.begin + width / 2,
                       top + height / 2 + 4, number);
  }
  return fmt::format(R"(<g class="sw-tasks">{}</g>)", svg);
}

// In each cell the kinds of task are stacked, each as high as its share of that time.
std::string draw_shares(const std::vector<Run>& runs, int top, int height, int cells) {
  const double width = static_cast<double>(kColumns) / cells;
  std::vector<std::array<double, kKinds>> shares(cells);
  for (const Run& run : runs) {
    const int last = std::min(static_cast<int>(run.end / width), cells - 1);
    for (int cell = static_cast<int>(run.begin / width); cell <= last; ++cell) {
      shares[cell][run.kind] +=
          std::min<double>(run.end / width, cell + 1) - std::max<double>(run.begin / width, cell);
    }
  }
  std::string svg;
  for (size_t kind = 0; kind < kKinds; ++kind) {
    if (std::ranges::count(runs, kind, &Run::kind) == 0) continue;
    const int bottom = top + height;
    std::string path = fmt::format("M{} {}", kLeft, bottom);
    int previous = bottom;
    for (int cell = 0; cell < cells; ++cell) {
      double share = 0;  // of this kind and those that are drawn over it
      for (size_t later = kind; later < kKinds; ++later) share += shares[cell][later];
      const int y = bottom - static_cast<int>(std::lround(std::min(share, 1.0) * height));
      if (y != previous) path += fmt::format("H{:.0f}V{}", kLeft + cell * width, y);
      previous = y;
    }
    svg += fmt::format(R"(<path class="{}" d="{}H{}V{}Z"/>)", kTaskStyles[kind], path,
                       kLeft + kColumns, bottom);
  }
  return svg;
}

}  // namespace

std::string schedule_chart(const Pipeline& pipeline, const PipelineTimeline& timeline) {
  if (!(timeline.seconds > 0) || !std::isfinite(timeline.seconds)) return {};
  const int stages = static_cast<int>(timeline.busy.size());
  const double per_second = kColumns / timeline.seconds;
  std::vector<std::vector<Run>> rows(stages);
  int64_t tasks = 0;
  for (size_t i = 0; i < pipeline.steps.size(); ++i) {
    const Pipeline::Step& step = pipeline.steps[i];
    if (step.kind != Pipeline::Step::Kind::Run) continue;
    const Pipeline::Task& task = pipeline.tasks[step.index];
    rows[task.stage].push_back({&step, static_cast<size_t>(task.kind),
                                timeline.steps[i].begin * per_second,
                                timeline.steps[i].end * per_second});
    ++tasks;
  }

  const int pitch = std::clamp(400 / stages, 8, 28);
  const int height = pitch - 2;
  std::string svg = fmt::format(
      R"(<svg class="sw-schedule" viewBox="0 0 {} {}" role="img" aria-label="The schedule">)",
      kLeft + kColumns + kRight, stages * pitch + 18);
  for (int stage = 0; stage < stages; ++stage) {
    const int top = stage * pitch;
    svg += band("sw-spare", top, top + height);
    if (pitch >= 12 || stage % 2 == 0) {
      svg += label(kLeft - 8, top + height / 2.0 + 4, "end", fmt::format("stage {}", stage));
    }
    svg += tasks <= kMostTasks
               ? draw_tasks(pipeline, rows[stage], top, height)
               : draw_shares(rows[stage], top, height, std::clamp(kCells / stages, 20, 500));
  }
  return svg + time_axis(timeline.seconds, stages * pitch + 14) + "</svg>";
}

}  // namespace shardwise::report
