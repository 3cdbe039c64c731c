#include <fmt/format.h>

#include <algorithm>

#include "base/saturating.h"
#include "program/report/groups.h"
#include "program/report/pictures.h"
#include "program/report/report.h"
#include "program/report/style.h"
#include "program/report/wording.h"

// All text reaches the page through element(), which escapes it.
namespace shardwise::report {
namespace {

// Of the rows or pictures of a section, the first few are shown and more unfold on a click.
constexpr size_t kShown = 8;
constexpr size_t kListed = 48;

// Longer texts may break anywhere, so that no name can push a table off the page.
constexpr size_t kLongestWord = 28;

constexpr size_t kPartColours = 4;  // in the style sheet

std::string wrap(std::string_view tag, std::string_view style, std::string_view html) {
  if (style.empty()) return fmt::format("<{0}>{1}</{0}>", tag, html);
  return fmt::format(R"(<{0} class="{1}">{2}</{0}>)", tag, style, html);
}

std::string element(std::string_view tag, std::string_view style, std::string_view text) {
  return wrap(tag, style, escaped(text));
}

std::string heading(std::string_view tag, std::string_view title, std::string_view note) {
  return "\n" + wrap(tag, "", escaped(title) + " " + element("span", "sw-note", note)) + "\n";
}

std::string percent(double part, double whole) {
  return fmt::format("{:.0f}%", whole > 0 ? 100 * part / whole : 0);
}

// Joins the first kShown items with `box`, and folds the others away.
template <class Box>
std::string folded(const std::vector<std::string>& items, const Box& box) {
  const auto fold = items.begin() + static_cast<int64_t>(std::min(items.size(), kShown));
  const auto boxed = [&](auto first, auto last) {
    return box(fmt::format("{}", fmt::join(first, last, "\n")));
  };
  if (fold == items.end()) return boxed(items.begin(), fold);
  const std::string summary =
      element("summary", "sw-note", fmt::format("{} more", items.end() - fold));
  return boxed(items.begin(), fold) + wrap("details", "", summary + boxed(fold, items.end()));
}

// ---- The headline

std::string card(std::string_view title, std::string_view figure, std::string_view note) {
  return wrap("div", "",
              escaped(title) + element("b", "", figure) + element("span", "sw-note", note));
}

std::string verdict(int64_t peak, std::optional<int64_t> limit) {
  if (!limit) return {};
  const bool fits = peak <= *limit;
  const std::string figures =
      fmt::format(" {} per device, of {}.{}", bytes_to_string(peak), bytes_to_string(*limit),
                  fits ? "" : " The time is that of the leanest schedule, not of the fastest.");
  return wrap("p", fits ? "sw-verdict sw-fits" : "sw-verdict sw-over",
              element("b", "", fits ? "It fits:" : "It does not fit:") + escaped(figures));
}

std::string cards(const Facts& facts, const PlanNotes& notes) {
  std::string given;
  for (const PlanNotes::Figure& figure : notes.figures) {
    given += card(figure.name, figure.value, figure.note);
  }
  const Timeline& time = facts.timeline;
  const int devices = facts.mesh.size();
  const double rate = time.seconds > 0 ? facts.flops / devices / time.seconds : 0;
  const int64_t loops = std::ssize(facts.uncounted_loops);
  const std::string uncounted = loops == 0 ? ""
                                           : card("Of unknown length", counted(loops, "while loop"),
                                                  "counted as one trip each");
  const int64_t parts = facts.microbatches;
  const std::string split =
      parts == 1 ? "" : card("Microbatches", with_commas(parts), "of each device's rows");
  const std::string idle = !facts.stages
                               ? ""
                               : card("Idle", share_to_string(facts.stages->timeline.idle_share()),
                                      "waiting for another stage");
  const double recomputed = facts.recomputed_flops;
  const std::string repeated =
      recomputed == 0 ? ""
                      : card("Recomputed", flops_to_string(recomputed), "to meet the memory limit");
  return wrap(
      "div", "sw-cards",
      card("Peak memory", bytes_to_string(facts.memory.peak_bytes), "on the fullest device") +
          card("Estimated time", seconds_to_string(time.seconds),
               percent(time.exchange_seconds, time.seconds) + " waiting for exchanges") +
          card("Arithmetic", flops_to_string(facts.flops),
               flops_to_string(rate) + "/s per device") +
          card("Exchanged", bytes_to_string(facts.traffic.bytes),
               "in " + counted(std::ssize(facts.traffic.collectives), "collective")) +
          given + idle + split + repeated + uncounted);
}

std::string key(std::string_view style, const std::string& text) {
  return wrap("span", fmt::format("sw-key {}", style), "") + escaped(text);
}

std::string parts_section(const std::vector<PlanNotes::MemoryPart>& parts) {
  if (parts.empty()) return {};
  std::string bar;
  std::string keys;
  for (size_t i = 0; i < parts.size(); ++i) {
    const std::string style = fmt::format("sw-part{}", i % kPartColours);
    if (parts[i].bytes > 0) {
      bar += fmt::format(R"(<span class="{}" style="flex:{}"></span>)", style, parts[i].bytes);
    }
    keys += key(style, parts[i].name + ", " + bytes_to_string(parts[i].bytes));
  }
  return heading("h2", "Memory at the peak", "by use; weights include their copies") +
         wrap("div", "sw-parts", bar) + wrap("p", "sw-note", keys);
}

std::string memory_section(const Facts& facts, std::optional<int64_t> limit) {
  const MemoryUse& memory = facts.memory;
  const std::string stage = facts.stages ? fmt::format(", of stage {}", facts.stages->fullest) : "";
  return heading("h2", "Memory over time", fmt::format("on device {}{}", memory.device, stage)) +
         memory_chart(facts, limit) +
         wrap("p", "sw-note",
              key("sw-input", "inputs, " + bytes_to_string(memory.input_bytes)) +
                  key("sw-output",
                      "results with no donor, " + bytes_to_string(memory.output_bytes)) +
                  key("sw-temporary",
                      (facts.stages ? "temporaries, " : "temporaries, in an arena of ") +
                          bytes_to_string(memory.arena_bytes)) +
                  key("sw-exchange", "waiting for exchanges"));
}

// ---- The tables, whose first three columns are bytes, a bar and a count

std::string amount_cells(int64_t bytes, int64_t most, std::string_view style,
                         std::string_view count) {
  const double share = std::min(static_cast<double>(bytes) / static_cast<double>(most), 1.0);
  return element("td", "sw-number", bytes_to_string(bytes)) +
         wrap("td", "sw-share",
              fmt::format(R"(<span class="sw-bar {}" style="width:{:.1f}%"></span>)", style,
                          100 * share)) +
         element("td", "sw-number", count);
}

std::string_view word_style(std::string_view text) {
  return text.size() <= kLongestWord ? "sw-word" : "";
}

std::string word_cell(std::string_view text) { return element("td", word_style(text), text); }

std::string source_cell(const std::string& source) {
  const std::string shown = printable(without_folders(source));
  return fmt::format(R"(<td class="sw-code {}" title="{}">{}</td>)", word_style(shown),
                     escaped(printable(source)), escaped(shown));
}

std::string remainder_row(int64_t bytes, int64_t most, std::string_view count,
                          std::string_view text) {
  return wrap("tr", "",
              amount_cells(bytes, most, "sw-spare", count) +
                  fmt::format(R"(<td class="sw-note" colspan="5">{}</td>)", escaped(text)));
}

// One row for each of the first kListed groups, and one for the rest.
template <class Group, class Cells>
std::vector<std::string> rows_of(const std::vector<Group>& groups, const Cells& cells) {
  std::vector<std::string> rows;
  int64_t other_count = 0;
  int64_t other_bytes = 0;
  for (const Group& group : groups) {
    if (rows.size() < kListed) {
      rows.push_back(wrap("tr", "", cells(group)));
    } else {
      other_count = saturating_add(other_count, group.count);
      other_bytes = saturating_add(other_bytes, group.bytes);
    }
  }
  if (other_count > 0) {
    rows.push_back(remainder_row(other_bytes, groups[0].bytes, with_commas(other_count),
                                 "others, which to_json() lists"));
  }
  return rows;
}

std::string table(std::string_view style, std::initializer_list<std::string_view> titles,
                  const std::vector<std::string>& rows, std::string_view bytes = "Bytes",
                  std::string_view count = "Count") {
  std::string head =
      element("th", "sw-number", bytes) + element("th", "", "") + element("th", "sw-number", count);
  for (std::string_view title : titles) head += element("th", "", title);
  head = wrap("thead", "", wrap("tr", "", head));
  return folded(rows, [&](const std::string& body) {
    return wrap("div", "sw-scroll", wrap("table", style, head + wrap("tbody", "", body)));
  });
}

std::string tensor_section(const MemoryUse& memory) {
  const std::vector<TensorGroup> groups = group_tensors(memory);
  if (groups.empty()) return {};
  const int64_t most = groups[0].bytes;
  std::vector<std::string> rows = rows_of(groups, [&](const TensorGroup& group) {
    const LiveTensor& tensor = *group.first;
    return amount_cells(group.bytes, most, fmt::format("sw-{}", tensor.role),
                        with_commas(group.count)) +
           word_cell(tensor.role) + element("td", "sw-code", group.names.to_string()) +
           element("td", "", type_to_string(tensor.type)) +
           element("td", "", spec_to_string(tensor.layout)) + source_cell(tensor.source);
  });
  if (memory.gap_bytes > 0) {
    const auto is_larger = [&](const TensorGroup& group) {
      return group.bytes >= memory.gap_bytes;
    };
    const int64_t rank = std::count_if(groups.begin(), groups.end(), is_larger);
    rows.insert(rows.begin() + std::min(rank, std::ssize(rows)),
                remainder_row(memory.gap_bytes, most, "", "unused, between temporaries"));
  }
  return heading("h2", "Live at the peak", "bytes on that device; shapes of whole tensors") +
         table("sw-tensors", {"Role", "Tensor", "Type", "Layout", "Source"}, rows);
}

std::string collective_section(const Facts& facts) {
  const std::vector<CollectiveGroup> groups = group_collectives(facts);
  if (groups.empty()) return heading("h2", "Collectives", "none: nothing moves between devices");
  const std::vector<std::string> rows = rows_of(groups, [&](const CollectiveGroup& group) {
    const Collective& collective = *group.first;
    const std::string names = group.names.to_string();
    const std::string tensor = (names.empty() ? "" : element("span", "sw-code", names) + " ") +
                               escaped(type_to_string(group.detail->type()));
    return amount_cells(group.bytes, groups[0].bytes, "sw-exchange", with_commas(group.count)) +
           word_cell(collective.kind) + word_cell(axes_to_string(collective.axes)) +
           word_cell(seconds_to_string(group.seconds)) +
           wrap("td", "", tensor + element("div", "sw-note", printable(collective.reason))) +
           source_cell(collective.source);
  });
  return heading("h2", "Collectives", "bytes over the whole mesh; time if nothing hid it") +
         table("sw-collectives", {"Kind", "Axes", "Time", "Tensor and reason", "Source"}, rows);
}

// ---- The stages of a pipeline

std::string stage_table(const StageFacts& stages) {
  const int64_t most = std::max<int64_t>(std::ranges::max(stages.peaks), 1);
  std::vector<std::string> rows;
  for (const StageRow& stage : stage_rows(stages)) {
    rows.push_back(
        wrap("tr", "",
             amount_cells(stage.peak_bytes, most, "sw-input", std::to_string(rows.size())) +
                 word_cell(seconds_to_string(stage.busy_seconds)) +
                 word_cell(percent(stage.busy_seconds, stages.timeline.seconds)) +
                 element("td", "", fmt::format("{}", fmt::join(stage.chunks, ", ")))));
  }
  return table("sw-stages", {"Busy", "Of the step", "Chunks of the model"}, rows, "Peak", "Stage");
}

std::string schedule_section(const Facts& facts) {
  if (!facts.stages) return {};
  const Pipeline& pipeline = facts.stages->pipeline;
  constexpr std::array<const char*, kTaskStyles.size()> kMeanings = {
      "forward", "backward", "forward and backward", "weight gradient", "once a step"};
  std::string keys;
  for (size_t kind = 0; kind < kMeanings.size(); ++kind) {
    const auto is_of_kind = [&](const Pipeline::Task& task) {
      return static_cast<size_t>(task.kind) == kind;
    };
    if (std::ranges::any_of(pipeline.tasks, is_of_kind))
      keys += key(kTaskStyles[kind], kMeanings[kind]);
  }
  return heading("h2", "Schedule",
                 pipeline.schedule ? name_of(*pipeline.schedule) : "with no microbatches") +
         schedule_chart(pipeline, facts.stages->timeline) +
         wrap("p", "sw-note", keys + key("sw-spare", "runs no task")) + stage_table(*facts.stages);
}

// ---- The layouts

std::string shard_note(const Layout& layout) {
  if (layout.mesh.size() == 1) return "on the one device";
  if (layout.axis_set() == 0) return "whole on each of " + counted(layout.mesh.size(), "device");
  Shape largest;
  bool is_even = true;
  int64_t boxes = 1;
  int64_t filled = 1;
  for (const Cuts& cuts : layout.dims) {
    const Ints sizes = cuts.sizes();
    largest.push_back(cuts.largest_part());
    is_even = is_even && *std::min_element(sizes.begin(), sizes.end()) == cuts.largest_part();
    boxes *= std::ssize(sizes);
    filled *= std::ssize(sizes) - std::count(sizes.begin(), sizes.end(), 0);
  }
  std::string note = fmt::format("{} of {}{}", counted(boxes, "shard"), is_even ? "" : "up to ",
                                 to_string(largest));
  if (filled < boxes) note += fmt::format(", {} empty", with_commas(boxes - filled));
  const int64_t copies = layout.mesh.size() / boxes;
  return copies == 1 ? note : fmt::format("{}, each on {}", note, counted(copies, "device"));
}

std::string layout_section(const Facts& facts) {
  const std::vector<LayoutGroup> groups = group_layouts(facts);
  if (groups.empty()) return {};
  std::vector<std::string> figures;
  for (size_t i = 0; i < std::min(groups.size(), kListed); ++i) {
    const LayoutGroup& group = groups[i];
    const Layout& layout = *group.layout;
    const std::string caption =
        element("b", "", to_string(*group.shape)) + " " + escaped(spec_to_string(layout)) +
        element("div", "sw-note", shard_note(layout)) +
        wrap("div", "",
             element("span", "sw-code", group.names.to_string()) +
                 (group.has_other_names ? element("span", "sw-note", " and others") : ""));
    figures.push_back(
        wrap("figure", "", layout_picture(layout, *group.shape) + wrap("figcaption", "", caption)));
  }
  std::string html =
      heading("h2", "Layouts", "largest first; each shard shows the first device that holds it") +
      folded(figures, [](const std::string& some) { return wrap("div", "sw-layouts", some); });
  if (groups.size() <= kListed) return html;
  return html + element("p", "sw-note",
                        fmt::format("to_json() lists {} of smaller tensors.",
                                    counted(std::ssize(groups) - int64_t{kListed}, "more layout")));
}

}  // namespace

std::string to_html(const Facts& facts, const PlanNotes& notes) {
  const Mesh& mesh = facts.mesh;
  const std::string title =
      notes.title.empty() ? "Plan for " + counted(mesh.size(), "device") : printable(notes.title);
  const std::string description =
      notes.description.empty() ? "" : element("p", "", notes.description);
  const std::string body = heading("h1", title, mesh_to_string(mesh)) + description +
                           verdict(facts.memory.peak_bytes, notes.memory_limit) +
                           cards(facts, notes) + parts_section(notes.memory_parts) +
                           schedule_section(facts) + memory_section(facts, notes.memory_limit) +
                           tensor_section(facts.memory) + collective_section(facts) +
                           layout_section(facts);
  return fmt::format(R"(<!DOCTYPE html>
<html lang="en"><head><meta charset="utf-8">
<meta name="viewport" content="width=device-width,initial-scale=1">
{}<style>{}{}</style></head>
<body>{}</body></html>
)",
                     element("title", "", title), kStyle, facts.stages ? kScheduleStyle : "",
                     wrap("div", "sw-plan", body));
}

}  // namespace shardwise::report
