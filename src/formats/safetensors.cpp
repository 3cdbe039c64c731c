#include "formats/safetensors.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <tuple>

#include "formats/json.h"
#include "formats/limits.h"
#include "shardwise/error.h"

namespace shardwise::formats {
namespace {

constexpr int64_t kLengthBytes = 8;

constexpr std::array<std::pair<std::string_view, DType>, 13> kDTypes = {{
    {"BOOL", DType::Bool},
    {"I8", DType::Int8},
    {"I16", DType::Int16},
    {"I32", DType::Int32},
    {"I64", DType::Int64},
    {"U8", DType::UInt8},
    {"U16", DType::UInt16},
    {"U32", DType::UInt32},
    {"U64", DType::UInt64},
    {"F16", DType::Float16},
    {"BF16", DType::BFloat16},
    {"F32", DType::Float32},
    {"F64", DType::Float64},
}};

// What people give in place of a safetensors file, by its first bytes.
struct Lookalike {
  std::string_view start;
  std::string_view what;
  std::string_view way_out;
};

constexpr std::string_view kConvert = "Convert it to safetensors";
constexpr std::string_view kDownloadRaw = "Download the file itself, as `hf download` does";
constexpr std::array<Lookalike, 9> kLookalikes = {{
    {"version https://git-lfs", "a Git LFS pointer", "Fetch the weights with `git lfs pull`"},
    {"PK\x03\x04", "a zip archive or a PyTorch pickle, which is never unpickled", kConvert},
    {"\x80\x02", "a pickle, which is never unpickled", kConvert},
    {"\x80\x04", "a pickle, which is never unpickled", kConvert},
    {"\x80\x05", "a pickle, which is never unpickled", kConvert},
    {"GGUF", "a GGUF file", kConvert},
    {"\x93NUMPY", "a .npy file", "Read it with numpy.load, and pass the array to asarray"},
    {"<!", "a web page", kDownloadRaw},
    {"<html", "a web page", kDownloadRaw},
}};

struct Entry {
  std::string name;
  TensorType type;
  Range bytes;  // from the end of the header
};

// Only for a file that does not start with a header's length, which may look like anything.
void reject_lookalike(const File& file) {
  const std::string start = file.read_text(0, std::min<int64_t>(file.size(), 32));
  for (const Lookalike& other : kLookalikes) {
    if (start.starts_with(other.start)) {
      reject(file.path(), fmt::format("it is {}, and not a safetensors file", other.what),
             other.way_out);
    }
  }
}

int64_t header_length(const File& file) {
  if (file.size() < kLengthBytes) {
    reject_lookalike(file);
    reject(file.path(), fmt::format("it is truncated: {} bytes hold no header", file.size()));
  }
  uint64_t length = 0;
  file.read(0, kLengthBytes, reinterpret_cast<std::byte*>(&length));
  if (length > kMaxHeaderBytes) {
    reject_lookalike(file);
    reject(file.path(),
           fmt::format("it is damaged, or not a safetensors file: its header claims {} bytes, and "
                       "the limit is {}",
                       length, kMaxHeaderBytes));
  }
  if (length > file.size() - kLengthBytes) {
    reject_lookalike(file);
    reject(file.path(),
           fmt::format("it is truncated: it has {} bytes, but its header alone takes {}",
                       file.size(), kLengthBytes + length));
  }
  return static_cast<int64_t>(length);
}

// The list at `key`, if it holds only integers from 0 to 2^63 - 1.
std::optional<Ints> counts_at(const Json& fields, const char* key) {
  const auto list = fields.find(key);
  if (list == fields.end() || !list->is_array()) return std::nullopt;
  Ints counts;
  for (const Json& item : *list) {
    if (!item.is_number_unsigned() || item.get<uint64_t>() > std::numeric_limits<int64_t>::max()) {
      return std::nullopt;
    }
    counts.push_back(item.get<int64_t>());
  }
  return counts;
}

DType parse_dtype(const std::string& path, const std::string& name, const Json& fields) {
  const auto field = fields.find("dtype");
  if (field == fields.end() || !field->is_string()) {
    reject(path, fmt::format("tensor {} has no dtype", in_quotes(name)));
  }
  const auto& stored = field->get_ref<const std::string&>();
  for (const auto& [code, dtype] : kDTypes) {
    if (code == stored) return dtype;
  }
  reject(path,
         fmt::format("tensor {} has the unsupported dtype {}", in_quotes(name), in_quotes(stored)),
         "Save it as bool, an integer of 8 to 64 bits, or a float of 16 to 64 bits");
}

Shape parse_shape(const std::string& path, const std::string& name, const Json& fields) {
  const std::optional<Ints> shape = counts_at(fields, "shape");
  if (!shape || shape->size() > kMaxRank) {
    reject(path, fmt::format("the shape of tensor {} is not a list of at most {} lengths",
                             in_quotes(name), kMaxRank));
  }
  try {
    check_shape("load", *shape);
  } catch (const ShapeError&) {
    reject(path, fmt::format("tensor {} has shape {}, which is too large for any file",
                             in_quotes(name), to_string(*shape)));
  }
  return *shape;
}

Entry parse_entry(const std::string& path, const std::string& name, const Json& fields) {
  TensorType type{parse_dtype(path, name, fields), parse_shape(path, name, fields)};
  const std::optional<Ints> offsets = counts_at(fields, "data_offsets");
  if (!offsets || offsets->size() != 2 || offsets->front() > offsets->back()) {
    reject(path, fmt::format("the data_offsets of tensor {} are not a start and an end",
                             in_quotes(name)));
  }
  const Range bytes{offsets->front(), offsets->back()};
  if (bytes.size() != type.bytes()) {
    reject(path,
           fmt::format("tensor {} has {} bytes, but {} of shape {} takes {}", in_quotes(name),
                       bytes.size(), name_of(type.dtype), to_string(type.shape), type.bytes()));
  }
  return {name, std::move(type), bytes};
}

void check_tiling(const std::string& path, std::vector<Entry>& entries, int64_t data_bytes) {
  std::sort(entries.begin(), entries.end(), [](const Entry& a, const Entry& b) {
    return std::tie(a.bytes.begin, a.bytes.end) < std::tie(b.bytes.begin, b.bytes.end);
  });
  int64_t end = 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    const Entry& entry = entries[i];
    if (entry.bytes.end > data_bytes) {
      reject(path, fmt::format("it is truncated: tensor {} ends {} bytes past the end of the file",
                               in_quotes(entry.name), entry.bytes.end - data_bytes));
    }
    if (entry.bytes.begin < end) {
      reject(path, fmt::format("tensors {} and {} overlap", in_quotes(entries[i - 1].name),
                               in_quotes(entry.name)));
    }
    if (entry.bytes.begin > end) {
      reject(path, fmt::format("the {} bytes before tensor {} belong to no tensor",
                               entry.bytes.begin - end, in_quotes(entry.name)));
    }
    end = entry.bytes.end;
  }
  if (end < data_bytes) {
    reject(path, fmt::format("its last {} bytes belong to no tensor", data_bytes - end));
  }
}

}  // namespace

StoredTensors open_safetensors(const std::string& path) {
  const auto file = std::make_shared<const File>(path);
  const int64_t length = header_length(*file);
  const Json header = parse_object(file->read_text(kLengthBytes, length), path, "header");

  std::vector<Entry> entries;
  for (const auto& [name, fields] : header.get_ref<const Json::object_t&>()) {
    if (name != "__metadata__") entries.push_back(parse_entry(path, name, fields));
  }
  const int64_t data_start = kLengthBytes + length;
  check_tiling(path, entries, file->size() - data_start);

  StoredTensors tensors;
  for (const Entry& entry : entries) {
    tensors[entry.name] = stored_tensor(file, data_start + entry.bytes.begin, entry.type);
  }
  return tensors;
}

}  // namespace shardwise::formats
