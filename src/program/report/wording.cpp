#include "program/report/wording.h"

#include <fmt/format.h>

#include <array>

namespace shardwise::report {
namespace {

constexpr size_t kLongestText = 240;

// Three significant digits, in the largest of `units` that gives at least 1. Each is 1,000 times
// the one before it.
template <size_t N>
std::string in_units(double amount, const std::array<std::string_view, N>& units) {
  size_t unit = 0;
  for (; amount >= 999.5 && unit + 1 < N; ++unit) amount /= 1000;
  if (amount >= 999.5) return fmt::format("{:.0f} {}", amount, units[unit]);
  return fmt::format("{:.3g} {}", amount, units[unit]);
}

bool continues_character(char byte) { return (static_cast<unsigned char>(byte) & 0xc0) == 0x80; }

}  // namespace

std::string seconds_to_string(double seconds) {
  if (seconds == 0) return "0 s";
  return in_units<4>(seconds * 1e9, {"ns", "us", "ms", "s"});
}

std::string flops_to_string(double flops) {
  return in_units<8>(flops,
                     {"FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP", "ZFLOP"});
}

std::string share_to_string(double share) { return fmt::format("{:.1f}%", 100 * share); }

std::string with_commas(int64_t number) {
  if (number < 1000) return std::to_string(number);
  return fmt::format("{},{:03}", with_commas(number / 1000), number % 1000);
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", with_commas(count), noun, count == 1 ? "" : "s");
}

std::string printable(std::string_view text) {
  std::string result;
  for (const char byte : text) {
    if (result.size() >= kLongestText && !continues_character(byte)) return result + "...";
    const auto code = static_cast<unsigned char>(byte);
    if (code < 0x20 || code == 0x7f) {
      result += fmt::format("\\x{:02x}", code);
    } else {
      result += byte;
    }
  }
  return result;
}

std::string escaped(std::string_view text) {
  std::string result;
  for (const char byte : text) {
    if (contains(std::string_view("&<>\"'"), byte)) {
      result += fmt::format("&#{};", static_cast<int>(byte));
    } else {
      result += byte;
    }
  }
  return result;
}

std::string without_folders(std::string_view source) {
  return std::string(source.substr(source.rfind('/') + 1));
}

std::string mesh_to_string(const Mesh& mesh) {
  std::vector<std::string> entries;
  for (const Mesh::Axis& axis : mesh.shape()) {
    entries.push_back(fmt::format("{}={}", printable(axis.name), axis.size));
  }
  return fmt::format("{}", fmt::join(entries, ", "));
}

std::string axes_to_string(const std::vector<std::string>& axes) {
  return printable(fmt::format("{}", fmt::join(axes, "*")));
}

std::string spec_to_string(const Layout& layout) {
  if (layout.axis_set() == 0) return layout.mesh.size() == 1 ? "whole" : "replicated";
  std::vector<std::string> entries;
  entries.reserve(layout.dims.size());
  for (const Cuts& cuts : layout.dims) {
    entries.push_back(cuts.axes().empty() ? "None" : axes_to_string(axis_names(layout.mesh, cuts)));
  }
  return fmt::format("({})", fmt::join(entries, ", "));
}

std::string type_to_string(const TensorType& type) {
  return fmt::format("{} {}", name_of(type.dtype), to_string(type.shape));
}

std::vector<std::string> axis_names(const Mesh& mesh, const Cuts& cuts) {
  std::vector<std::string> names;
  for (int axis : cuts.axes()) names.push_back(mesh.shape()[axis].name);
  return names;
}

}  // namespace shardwise::report
