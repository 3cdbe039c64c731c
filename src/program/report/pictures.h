#pragma once

#include <array>
#include <optional>
#include <string>

#include "program/report/report.h"

// SVG elements for the page, whose style sheet gives them their colours.
namespace shardwise::report {

// The memory of the fullest device over time, and below it, when devices wait for exchanges. A
// limit is drawn as a line, which is not to scale if that would flatten the rest.
std::string memory_chart(const Facts& facts, std::optional<int64_t> limit);

// The style of each kind of task, in the order of Pipeline::Task::Kind.
constexpr std::array<std::string_view, 5> kTaskStyles = {"sw-forward", "sw-backward", "sw-both",
                                                         "sw-weights", "sw-other"};

// A row for each stage, with its tasks over time. Of many tasks it shows only which share of the
// time each kind takes, so that its size does not grow with them.
std::string schedule_chart(const Pipeline& pipeline, const PipelineTimeline& timeline);

// Two dimensions of a tensor, the split ones first, and which device holds each box. Of many parts,
// only the first and last few are drawn.
std::string layout_picture(const Layout& layout, const Shape& shape);

}  // namespace shardwise::report
