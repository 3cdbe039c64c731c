#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "mesh/layout.h"

// Figures and names, as the text and the page show them.
namespace shardwise::report {

std::string seconds_to_string(double seconds);  // "12.5 ms"
std::string flops_to_string(double flops);      // "1.25 TFLOP"
std::string share_to_string(double share);      // "15.8%"
std::string with_commas(int64_t number);        // "4,096"

// "1 device", "4,096 devices".
std::string counted(int64_t count, std::string_view noun);

// A user's text on one line and of bounded length, with its control characters spelled out.
std::string printable(std::string_view text);

// Text that stays text inside an HTML element or a quoted attribute.
std::string escaped(std::string_view text);

// "/home/me/train.py:12" as "train.py:12".
std::string without_folders(std::string_view source);

// The results of these four have been through `printable`.
std::string mesh_to_string(const Mesh& mesh);                      // "data=8, model=4"
std::string axes_to_string(const std::vector<std::string>& axes);  // "data*model"
std::string spec_to_string(const Layout& layout);                  // "(data*model, None)"
std::string type_to_string(const TensorType& type);                // "float32 (8, 768)"

std::vector<std::string> axis_names(const Mesh& mesh, const Cuts& cuts);

}  // namespace shardwise::report
