#include "program/report/plot.h"

#include <fmt/core.h>

#include <cmath>

#include "program/report/wording.h"

namespace shardwise::report::plot {
namespace {

// The least of 1, 2 and 5 times a power of ten that is at least `least`.
double round_step(double least) {
  const double power = std::pow(10, std::floor(std::log10(least)));
  for (const double factor : {1, 2, 5}) {
    if (factor * power >= least) return factor * power;
  }
  return 10 * power;
}

}  // namespace

std::string band(std::string_view style, double top, double bottom) {
  return fmt::format(R"(<rect class="{}" x="{}" y="{:.1f}" width="{}" height="{:.1f}"/>)", style,
                     kLeft, top, kColumns, bottom - top);
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor,
                     text);
}

std::string time_axis(double seconds, double y) {
  std::string svg;
  const double step = round_step(seconds / 8);
  for (int i = 0; i * step <= 0.97 * seconds; ++i) {
    svg += label(kLeft + i * step / seconds * kColumns, y, i == 0 ? "start" : "middle",
                 seconds_to_string(i * step));
  }
  return svg;
}

}  // namespace shardwise::report::plot
