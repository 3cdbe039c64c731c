#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "program/report/report.h"

// Groups what the layers of a model repeat into one row each. Rows come largest first, and point
// into the Facts.
namespace shardwise::report {

// Stands for names that differ only in their numbers.
//
//   h.0.ln_1.weight, h.1.ln_1.weight and h.11.ln_1.weight give h.{0..11}.ln_1.weight
class NamePattern {
 public:
  // The key is equal for the names that one pattern can stand for.
  static std::string key_of(std::string_view name);

  void add(std::string_view name);
  std::string to_string() const;  // printable

 private:
  // The text and the numbers of the names, by turns, at their least and greatest.
  std::vector<std::string> least_;
  std::vector<std::string> greatest_;
};

struct TensorGroup {
  const LiveTensor* first = nullptr;
  NamePattern names;
  int64_t count = 0;
  int64_t bytes = 0;
};

std::vector<TensorGroup> group_tensors(const MemoryUse& memory);

struct CollectiveGroup {
  const Collective* first = nullptr;
  const Traffic::Detail* detail = nullptr;
  NamePattern names;
  int64_t count = 0;  // with every trip
  int64_t bytes = 0;
  double seconds = 0;  // if nothing overlapped them
};

std::vector<CollectiveGroup> group_collectives(const Facts& facts);

struct StageRow {
  int64_t peak_bytes = 0;
  double busy_seconds = 0;
  std::vector<int> chunks;  // of the model, if there is a loop over microbatches
};

// By stage.
std::vector<StageRow> stage_rows(const StageFacts& facts);

// One shape in one layout, among the ports, the tensors at the peak and the ends of collectives.
struct LayoutGroup {
  const Shape* shape = nullptr;
  const Layout* layout = nullptr;
  NamePattern names;  // of the first kind of tensor that has it
  bool has_other_names = false;
  int64_t bytes = 0;  // of the largest such tensor, whole
};

// Scalars and empty tensors are left out.
std::vector<LayoutGroup> group_layouts(const Facts& facts);

}  // namespace shardwise::report
