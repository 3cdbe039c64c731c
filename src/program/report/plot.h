#pragma once

#include <string>
#include <string_view>

// What the charts over time share, so that they line up on the page.
namespace shardwise::report::plot {

// In pixels: the plot, and the margins beside it.
constexpr int kLeft = 72;
constexpr int kColumns = 1000;
constexpr int kRight = 8;

// A rectangle across the plot.
std::string band(std::string_view style, double top, double bottom);

std::string label(double x, double y, std::string_view anchor, std::string_view text);

// Round times up to `seconds`, on the line `y`.
std::string time_axis(double seconds, double y);

}  // namespace shardwise::report::plot
