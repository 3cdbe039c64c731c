#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "program/report/pictures.h"
#include "program/report/plot.h"
#include "program/report/wording.h"
#include "program/work.h"

namespace shardwise::report {
namespace {

using namespace plot;

// In pixels. The plot has one column of data for each.
constexpr int kTop = 24;
constexpr int kBottom = kTop + 170;
constexpr int kStripTop = kBottom + 5;
constexpr int kStripHeight = 12;
constexpr int kHeight = kStripTop + kStripHeight + 20;

constexpr double kNarrowestTrip = 8;  // that is drawn by itself, in columns
constexpr double kHighestLimit = 4;   // that is drawn to scale, in peaks

struct Column {
  double temporaries = 0;  // the most, in bytes
  double exchanging = 0;   // as a share of its time
};

// Draws Programs into columns. A loop shows each of its trips, if they are wide enough to see.
class Painter {
 public:
  explicit Painter(const Facts& facts)
      : costs_(facts.rates), per_second_(kColumns / facts.timeline.seconds) {
    paint(facts.program, facts.timeline, facts.memory, {0}, 0);
  }

  const std::vector<Column>& columns() const { return columns_; }

 private:
  // The Program begins at each of `starts`, in seconds, above `base` bytes of other temporaries. A
  // stage of a pipeline has none.
  void paint(const Program* program, const Timeline& timeline, const MemoryUse& memory,
             const std::vector<double>& starts, double base) {
    for (size_t step = 0; step < timeline.steps.size(); ++step) {
      const double begin = step == 0 ? 0 : timeline.steps[step - 1].end;
      const double length = timeline.steps[step].end - begin;
      const double bytes = base + static_cast<double>(memory.temporary_bytes[step]);
      const Instruction* instruction = program != nullptr ? &program->instructions[step] : nullptr;
      const bool is_loop = instruction != nullptr && instruction->body;
      const int64_t trips = is_loop ? trips_of(program->graph, *instruction) : 0;
      if (trips == 0 || length * per_second_ < kNarrowestTrip * static_cast<double>(trips)) {
        for (double start : starts)
          fill(start + begin, length, bytes, timeline.steps[step].exchange);
        continue;
      }
      const Program& body = *instruction->body;
      const Timeline inner = costs_.simulate(body);
      const MemoryUse use = memory_use(body, complete_names(body, {}), {});
      std::vector<double> trip_starts;
      for (double start : starts) {
        for (int64_t trip = 0; trip < trips; ++trip) {
          trip_starts.push_back(start + begin + static_cast<double>(trip) * inner.seconds);
        }
      }
      paint(&body, inner, use, trip_starts,
            std::max(bytes - static_cast<double>(use.arena_bytes), base));
    }
  }

  void fill(double start, double seconds, double bytes, double exchange_seconds) {
    const double begin = start * per_second_;
    const double end = (start + seconds) * per_second_;
    const int last = std::min(static_cast<int>(end), kColumns - 1);
    for (int i = std::min(static_cast<int>(begin), last); i <= last; ++i) {
      Column& column = columns_[i];
      column.temporaries = std::max(column.temporaries, bytes);
      const double overlap = std::min<double>(end, i + 1) - std::max<double>(begin, i);
      if (overlap > 0) column.exchanging += overlap * exchange_seconds / seconds;
    }
  }

  CostModel costs_;
  double per_second_;  // columns
  std::vector<Column> columns_ = std::vector<Column>(kColumns);
};

// The area between the line y = `base` and, in each column, y_of(column).
template <class F>
std::string area(std::string_view style, const std::vector<Column>& columns, double base,
                 const F& y_of) {
  std::string path = fmt::format("M{} {:.1f}", kLeft, base);
  std::string previous;
  for (int i = 0; i < kColumns; ++i) {
    const std::string y = fmt::format("{:.1f}", y_of(columns[i]));
    if (y != previous) path += fmt::format("H{}V{}", kLeft + i, y);
    previous = y;
  }
  return fmt::format(R"(<path class="{}" d="{}H{}V{:.1f}Z"/>)", style, path, kLeft + kColumns,
                     base);
}

}  // namespace

std::string memory_chart(const Facts& facts, std::optional<int64_t> limit) {
  const MemoryUse& memory = facts.memory;
  const double seconds = facts.timeline.seconds;
  if (memory.peak_bytes == 0 || !(seconds > 0) || !std::isfinite(seconds)) return {};
  const auto peak = static_cast<double>(memory.peak_bytes);
  const auto most = static_cast<double>(limit.value_or(0));
  const bool is_far = most > kHighestLimit * peak;
  const double top = is_far ? 1.25 * peak : std::max(peak, most);
  const auto inputs = static_cast<double>(memory.input_bytes);
  const double ports = inputs + static_cast<double>(memory.output_bytes);
  const auto y = [&](double bytes) {
    return kBottom - (kBottom - kTop) * std::min(bytes / top, 1.0);
  };
  const std::vector<Column> columns = Painter(facts).columns();

  std::string svg = fmt::format(
      R"(<svg class="sw-chart" viewBox="0 0 {} {}" role="img" aria-label="Memory over time">)",
      kLeft + kColumns + kRight, kHeight);
  svg += band("sw-spare", y(peak), y(ports));
  svg += band("sw-output", y(ports), y(inputs));
  svg += band("sw-input", y(inputs), kBottom);
  svg += area("sw-temporary", columns, y(ports),
              [&](const Column& column) { return y(ports + column.temporaries); });

  const double step = std::max(1.0, std::exp2(std::ceil(std::log2(top / 5))));
  for (int i = 0; i * step <= (is_far ? peak : top) && i * step < static_cast<double>(INT64_MAX);
       ++i) {
    svg +=
        fmt::format(R"(<path class="sw-rule" d="M{} {:.1f}h{}"/>)", kLeft, y(i * step), kColumns);
    svg +=
        label(kLeft - 8, y(i * step) + 4, "end", bytes_to_string(static_cast<int64_t>(i * step)));
  }

  const auto fullest = std::ranges::max_element(columns, {}, &Column::temporaries);
  const double x = kLeft + static_cast<double>(fullest - columns.begin());
  const bool is_late = x > kLeft + kColumns - 150;
  svg += fmt::format(R"(<path class="sw-peak" d="M{:.1f} {}V{}"/>)", x, kTop - 16, kBottom);
  svg += label(is_late ? x - 6 : x + 6, kTop - 7, is_late ? "end" : "start",
               "peak, " + bytes_to_string(memory.peak_bytes));

  if (limit) {
    const double level = y(most);
    const bool is_left = x > kLeft + kColumns / 2.0;  // away from the label of the peak
    svg += fmt::format(R"(<path class="sw-limit" d="M{} {:.1f}h{}"/>)", kLeft, level, kColumns);
    svg += fmt::format(
        R"(<g class="sw-limit-label">{}</g>)",
        label(is_left ? kLeft + 6 : kLeft + kColumns - 6, level - 7, is_left ? "start" : "end",
              "limit, " + bytes_to_string(*limit) + (is_far ? ", not to scale" : "")));
  }

  svg += band("sw-spare", kStripTop, kStripTop + kStripHeight);
  svg += area("sw-exchange", columns, kStripTop + kStripHeight, [](const Column& column) {
    return kStripTop + kStripHeight * (1 - std::min(column.exchanging, 1.0));
  });
  svg += label(kLeft - 8, kStripTop + kStripHeight - 1, "end", "waiting");
  return svg + time_axis(seconds, kHeight - 4) + "</svg>";
}

}  // namespace shardwise::report
