#include "formats/checkpoint/index.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>

#include "formats/files/checksum.h"
#include "formats/files/json.h"
#include "formats/files/safetensors.h"

namespace shardwise::formats {
namespace {

constexpr std::string_view kFormat = "shardwise-checkpoint";
constexpr int kVersion = 1;
constexpr int64_t kLatestTime = 9'000'000'000'000'000'000;  // in 2255; adding to it cannot overflow

// The text starts with this, 16 digits, a quote and a comma. The checksum is of all the rest.
constexpr std::string_view kOpening = R"({"checksum":")";
constexpr size_t kSealBytes = kOpening.size() + kChecksumDigits + 2;

std::string seal_of(std::string_view rest) {
  return fmt::format("{}{}\",", kOpening, to_digits({checksum(rest)}));
}

class IndexParser {
 public:
  explicit IndexParser(const std::string& path) : path_(path) {}

  CheckpointIndex parse(const std::string& text) {
    const Json root = parse_object(text, path_, "text");
    require(string_at(root, "format") == kFormat, "its format is not that of a checkpoint");
    if (const int64_t version = count_at(root, "version"); version != kVersion) {
      reject(path_, fmt::format("it has version {}, and this release reads {}", version, kVersion),
             "Upgrade Shardwise");
    }
    if (root.contains("checksum")) {
      require(text.size() > kSealBytes &&
                  text.starts_with(seal_of(std::string_view(text).substr(kSealBytes))),
              "it is damaged, or was edited: it does not match its checksum");
    }
    if (root.contains("saved_at")) index_.saved_at = count_at(root, "saved_at");
    require(index_.saved_at >= 0 && index_.saved_at <= kLatestTime, "its saved_at is no time");
    index_.block_bytes = count_at(root, "block_bytes");
    require(index_.block_bytes > 0 && index_.block_bytes <= kMaxBlockBytes,
            "its block_bytes are not from 1 byte to 1 MiB");
    for (const Json& file : at(root, "files", Json::value_t::array)) add_file(file);
    for (const auto& item : at(root, "tensors", Json::value_t::object).items()) {
      add_tensor(item.key(), item.value());
    }
    for (const auto& [name, original] : index_.same_as) {
      require(index_.tensors.contains(original),
              fmt::format("tensor {} is the same as one that it lacks", in_quotes(name)));
    }
    for (const Json& node : at(root, "tree", Json::value_t::array)) {
      require(node.is_array() && node.size() == 2 && node[0].is_string() && node[1].is_string(),
              "its tree is not a list of pairs of strings");
      index_.tree.emplace_back(node[0].get<std::string>(), node[1].get<std::string>());
    }
    return std::move(index_);
  }

 private:
  void require(bool condition, std::string_view cause) const {
    if (!condition) reject(path_, cause, kRestoreCheckpoint);
  }

  const Json& at(const Json& object, const char* key, Json::value_t kind) const {
    const auto found = object.find(key);
    if (found == object.end() || found->type() != kind) {
      require(false, fmt::format("a field \"{}\" is missing, or of the wrong type", key));
    }
    return *found;
  }

  std::string string_at(const Json& object, const char* key) const {
    return at(object, key, Json::value_t::string).get<std::string>();
  }

  int64_t count_at(const Json& object, const char* key) const {
    return at(object, key, Json::value_t::number_unsigned).get<int64_t>();
  }

  void add_file(const Json& fields) {
    const auto sums = from_digits(string_at(fields, "header_checksum"));
    require(sums && sums->size() == 1, "a header_checksum is not 16 hexadecimal digits");
    index_.files.push_back({string_at(fields, "name"), sums->front()});
  }

  void add_tensor(const std::string& name, const Json& fields) {
    if (fields.contains("same_as")) {
      index_.same_as[name] = string_at(fields, "same_as");
      return;
    }
    const TensorType type = parse_type(path_, name, fields);
    const std::string bad_cuts = fmt::format("the cuts of {} do not tile it", in_quotes(name));
    const Json& lists = at(fields, "cuts", Json::value_t::array);
    require(lists.size() == type.rank(), bad_cuts);
    std::vector<Ints> cuts;
    for (const Json& list : lists) {
      int64_t rest = type.shape[cuts.size()];
      cuts.push_back(counts_in(list).value_or(Ints{0}));
      for (const int64_t length : cuts.back()) {
        require(length > 0 && length <= rest, bad_cuts);
        rest -= length;
      }
      require(rest == 0, bad_cuts);
    }

    const Grid grid(cuts);
    const std::optional<Ints> files = counts_in(at(fields, "files", Json::value_t::array));
    const auto is_listed = [&](int64_t file) { return file < std::ssize(index_.files); };
    require(files && std::ssize(*files) == grid.size() &&
                std::all_of(files->begin(), files->end(), is_listed),
            fmt::format("it does not give a file for each shard of {}", in_quotes(name)));
    index_.tensors[name] = {type, grid, files.value_or(Ints{})};
  }

  const std::string& path_;
  CheckpointIndex index_;
};

}  // namespace

std::string shard_key(const std::string& name, const Box& box) {
  Ints origin;
  for (const Range& range : box) origin.push_back(range.begin);
  return fmt::format("{}@{}", name, comma_separated(origin));
}

// The text is one line, so that nothing which converts line ends can break the checksum.
std::string index_text(const CheckpointIndex& index) {
  std::vector<std::string> files;
  files.reserve(index.files.size());
  for (const CheckpointIndex::File& file : index.files) {
    files.push_back(fmt::format(R"({{"name":{},"header_checksum":"{}"}})", json_string(file.name),
                                to_digits({file.header_checksum})));
  }
  std::vector<std::string> tensors;
  for (const auto& [name, entry] : index.tensors) {
    std::vector<std::string> cuts;
    for (const Ints& lengths : entry.grid.cuts()) {
      cuts.push_back(fmt::format("[{}]", comma_separated(lengths)));
    }
    tensors.push_back(fmt::format(R"({}:{{{},"cuts":[{}],"files":[{}]}})", json_string(name),
                                  type_fields(entry.type), comma_separated(cuts),
                                  comma_separated(entry.files)));
  }
  for (const auto& [name, original] : index.same_as) {
    tensors.push_back(
        fmt::format(R"({}:{{"same_as":{}}})", json_string(name), json_string(original)));
  }
  std::vector<std::string> tree;
  for (const auto& [kind, text] : index.tree) {
    tree.push_back(fmt::format("[{},{}]", json_string(kind), json_string(text)));
  }
  const std::string rest =
      fmt::format(R"("format":"{}","version":{},"saved_at":{},"block_bytes":{},"files":[{}],)"
                  R"("tensors":{{{}}},"tree":[{}]}})",
                  kFormat, kVersion, index.saved_at, index.block_bytes, comma_separated(files),
                  comma_separated(tensors), comma_separated(tree));
  return seal_of(rest) + rest;
}

CheckpointIndex parse_index(const std::string& text, const std::string& path) {
  return IndexParser(path).parse(text);
}

}  // namespace shardwise::formats
