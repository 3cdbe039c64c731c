#include "ir/attrs.h"

#include <algorithm>
#include <bit>

#include "base/error.h"
#include "base/hash.h"
#include "ir/graph.h"

namespace shardwise::ir {
namespace {

Hasher contents_of(const Region& region) {
  Hasher hasher;
  region->hash_into(hasher);
  return hasher;
}

// Regions compare by their contents, so that equal loops can be merged.
bool are_equal(const Attrs::Entry& a, const Attrs::Entry& b) {
  if (a == b) return true;
  const auto* first = std::get_if<Region>(&a.second);
  const auto* second = std::get_if<Region>(&b.second);
  return a.first == b.first && first != nullptr && second != nullptr &&
         contents_of(*first).digest() == contents_of(*second).digest();
}

struct ValueHash {
  uint64_t operator()(int64_t value) const { return value; }
  uint64_t operator()(double value) const { return std::bit_cast<uint64_t>(value); }
  uint64_t operator()(DType value) const { return static_cast<uint64_t>(value); }
  uint64_t operator()(Reducer value) const { return static_cast<uint64_t>(value); }
  uint64_t operator()(const Sharding& value) const { return value.hash(); }
  uint64_t operator()(const std::string& value) const { return of_sequence(value); }
  uint64_t operator()(const Ints& values) const { return of_sequence(values); }
  uint64_t operator()(const Region& region) const { return contents_of(region).hash(); }

  template <class Sequence>
  static uint64_t of_sequence(const Sequence& values) {
    uint64_t hash = values.size();
    for (auto value : values) hash = hash_combine(hash, value);
    return hash;
  }
};

}  // namespace

Attrs::Attrs(std::initializer_list<Entry> entries) : Attrs(std::vector<Entry>(entries)) {}

Attrs::Attrs(std::vector<Entry> entries) {
  if (entries.empty()) return;
  std::sort(entries.begin(), entries.end(),
            [](const Entry& a, const Entry& b) { return a.first < b.first; });
  for (const auto& [name, value] : entries) {
    hash_ = hash_combine(hash_, ValueHash::of_sequence(name));
    hash_ = hash_combine(hash_, std::visit(ValueHash{}, value));
  }
  entries_ = std::make_shared<const std::vector<Entry>>(std::move(entries));
}

Attrs Attrs::with(std::string_view name, Value value) const {
  std::vector<Entry> changed = entries();
  std::erase_if(changed, [&](const Entry& entry) { return entry.first == name; });
  changed.emplace_back(name, std::move(value));
  return Attrs(std::move(changed));
}

const std::vector<Attrs::Entry>& Attrs::entries() const {
  static const std::vector<Entry> none;
  return entries_ ? *entries_ : none;
}

const Attrs::Value& Attrs::at(std::string_view name) const {
  for (const Entry& entry : entries()) {
    if (entry.first == name) return entry.second;
  }
  fail<Error>("internal error: a node lacks the attribute \"{}\".", name);
}

bool Attrs::operator==(const Attrs& other) const {
  if (entries_ == other.entries_) return true;
  return hash_ == other.hash_ &&
         std::equal(entries().begin(), entries().end(), other.entries().begin(),
                    other.entries().end(), are_equal);
}

}  // namespace shardwise::ir
