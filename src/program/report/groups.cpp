#include "program/report/groups.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "base/hash.h"
#include "base/saturating.h"
#include "program/report/wording.h"

namespace shardwise::report {
namespace {

// Text, a number, text, and so on. Texts may be empty.
std::vector<std::string> split_at_numbers(std::string_view name) {
  std::vector<std::string> pieces(1);
  for (const char byte : name) {
    const bool is_digit = byte >= '0' && byte <= '9';
    if (is_digit != (pieces.size() % 2 == 0)) pieces.emplace_back();
    pieces.back() += byte;
  }
  return pieces;
}

bool is_less(const std::string& a, const std::string& b) {
  return a.size() != b.size() ? a.size() < b.size() : a < b;
}

template <class Group>
class Grouper {
 public:
  // The group with that key, which is `fresh` if there was none.
  Group& find(const Hasher& key, Group fresh) {
    const auto [entry, is_new] = indices_.try_emplace(key.digest(), groups_.size());
    if (is_new) groups_.push_back(std::move(fresh));
    return groups_[entry->second];
  }

  std::vector<Group> largest_first() && {
    std::stable_sort(groups_.begin(), groups_.end(),
                     [](const Group& a, const Group& b) { return a.bytes > b.bytes; });
    return std::move(groups_);
  }

 private:
  std::unordered_map<Digest, size_t, DigestHash> indices_;
  std::vector<Group> groups_;
};

Hasher key_of(const TensorType& type, const Layout& layout, std::string_view name) {
  Hasher key;
  key.add(static_cast<uint64_t>(type.dtype)).add(type.shape).add(layout.hash());
  key.add(NamePattern::key_of(name));
  return key;
}

}  // namespace

std::string NamePattern::key_of(std::string_view name) {
  const std::vector<std::string> pieces = split_at_numbers(name);
  std::string key;
  for (size_t i = 0; i < pieces.size(); ++i) key += i % 2 == 0 ? pieces[i] : "0";
  return key;
}

void NamePattern::add(std::string_view name) {
  const std::vector<std::string> pieces = split_at_numbers(name);
  if (least_.empty()) least_ = greatest_ = pieces;
  for (size_t i = 1; i < pieces.size(); i += 2) {
    least_[i] = std::min(least_[i], pieces[i], is_less);
    greatest_[i] = std::max(greatest_[i], pieces[i], is_less);
  }
}

std::string NamePattern::to_string() const {
  std::string text;
  for (size_t i = 0; i < least_.size(); ++i) {
    text +=
        least_[i] == greatest_[i] ? least_[i] : fmt::format("{{{}..{}}}", least_[i], greatest_[i]);
  }
  return printable(text);
}

std::vector<TensorGroup> group_tensors(const MemoryUse& memory) {
  Grouper<TensorGroup> grouper;
  for (const LiveTensor& tensor : memory.at_peak) {
    Hasher key = key_of(tensor.type, tensor.layout, tensor.name);
    TensorGroup& group = grouper.find(key.add(tensor.role).add(tensor.source), {&tensor});
    group.names.add(tensor.name);
    group.count += 1;
    group.bytes = saturating_add(group.bytes, tensor.bytes);
  }
  return std::move(grouper).largest_first();
}

std::vector<CollectiveGroup> group_collectives(const Facts& facts) {
  Grouper<CollectiveGroup> grouper;
  CostModel model(facts.rates);
  for (size_t i = 0; i < facts.traffic.collectives.size(); ++i) {
    const Collective& collective = facts.traffic.collectives[i];
    const Traffic::Detail& detail = facts.traffic.details[i];
    Hasher key = key_of(detail.type(), detail.from(), detail.input);
    key.add(detail.to().hash()).add(collective.kind).add(collective.source).add(collective.reason);
    for (const std::string& axis : collective.axes) key.add(axis);
    CollectiveGroup& group = grouper.find(key, {&collective, &detail});
    group.names.add(detail.input);
    group.count = saturating_add(group.count, detail.trips);
    group.bytes = saturating_add(group.bytes, collective.bytes);
    group.seconds +=
        static_cast<double>(detail.trips) *
        (detail.start != nullptr ? model.seconds(*detail.graph, *detail.start)
                                 : detail.share * facts.stages->costs.transfers[detail.transfer]);
  }
  return std::move(grouper).largest_first();
}

std::vector<StageRow> stage_rows(const StageFacts& facts) {
  std::vector<std::set<int>> chunks(facts.peaks.size());
  for (const Pipeline::Task& task : facts.pipeline.tasks) {
    if (task.kind != Pipeline::Task::Kind::Other) chunks[task.stage].insert(task.chunk);
  }
  std::vector<StageRow> rows;
  rows.reserve(chunks.size());
  for (size_t stage = 0; stage < chunks.size(); ++stage) {
    rows.push_back({facts.peaks[stage],
                    facts.timeline.busy[stage],
                    {chunks[stage].begin(), chunks[stage].end()}});
  }
  return rows;
}

std::vector<LayoutGroup> group_layouts(const Facts& facts) {
  Grouper<LayoutGroup> grouper;
  std::unordered_map<const Layout*, std::string> first_keys;
  const auto add = [&](const TensorType& type, const Layout& layout, const std::string& name) {
    if (type.shape.empty() || type.bytes() == 0) return;
    LayoutGroup& group =
        grouper.find(Hasher().add(type.shape).add(layout.hash()), {&type.shape, &layout});
    const std::string key = NamePattern::key_of(name);
    if (first_keys.try_emplace(group.layout, key).first->second == key) {
      group.names.add(name);
    } else {
      group.has_other_names = true;
    }
    group.bytes = std::max(group.bytes, type.bytes());
  };
  const auto add_ports = [&](const std::vector<Program::Port>& ports,
                             const std::vector<std::string>& names) {
    for (size_t i = 0; i < ports.size(); ++i) add(ports[i].type, ports[i].layout, names[i]);
  };
  add_ports(facts.inputs, facts.names.inputs);
  add_ports(facts.outputs, facts.names.outputs);
  for (const LiveTensor& tensor : facts.memory.at_peak)
    add(tensor.type, tensor.layout, tensor.name);
  for (size_t i = 0; i < facts.traffic.details.size(); ++i) {
    const Traffic::Detail& detail = facts.traffic.details[i];
    const std::string& kind = facts.traffic.collectives[i].kind;
    add(detail.type(), detail.from(), "operand of " + kind);
    add(detail.type(), detail.to(), detail.input.empty() ? kind : kind + " of " + detail.input);
  }
  return std::move(grouper).largest_first();
}

}  // namespace shardwise::report
