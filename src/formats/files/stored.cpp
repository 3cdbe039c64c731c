#include "formats/files/stored.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "execution/evaluate.h"
#include "formats/files/grid.h"
#include "formats/files/json.h"
#include "formats/files/narrowing.h"
#include "formats/files/safetensors.h"
#include "lazy/handle.h"
#include "mesh/slabs.h"
#include "tensor/annotation.h"
#include "tensor/record.h"

namespace shardwise::formats {
namespace {

// Published weights often differ from a model's own names by a prefix, such as "transformer.".
std::string advice_for_missing(const std::string& name, const StoredTensors& stored) {
  for (const auto& [other, source] : stored) {
    if (other.ends_with("." + name) || name.ends_with("." + other)) {
      return fmt::format("It has {}: use that name", in_quotes(other));
    }
  }
  return "Leave it out of `like`, or load without `like` to see the names";
}

Tensor typed_like(const Stored& stored, const std::string& name, const Tensor& model) {
  Tensor tensor = tensor_named(stored, name);
  if (tensor.shape() != model.shape()) {
    reject(stored.path,
           fmt::format("tensor {} has shape {}, but `like` has {}", in_quotes(name),
                       to_string(tensor.shape()), to_string(model.shape())),
           "Give `like` the stored shape");
  }
  check_supported(*stored.tensors.at(name));
  return cast_stored(stored.path, name, tensor, model.dtype());
}

// Only the layout is taken, so the result is real even if the model is a placeholder, and keeps
// nothing of the model alive.
Tensor laid_out_as(const Tensor& tensor, const lazy::Binding& model,
                   const lazy::Contents& foreseen) {
  const lazy::Value& value = *lazy::resolve(model.value);
  std::optional<Sharding> layout = model.annotation;
  if (!layout || !lazy::is_exact(*layout)) {
    lazy::check_not_escaped("load", value);
    if (value.upload_layout) layout = value.upload_layout;
    if (foreseen.resident && value.lineage.mesh) layout = lazy::settled_layout(*foreseen.resident);
  }
  if (!layout) return tensor;
  return lazy::make_tensor({place(lazy::value_of(tensor), *layout), model.annotation});
}

}  // namespace

Tensor tensor_named(const Stored& stored, const std::string& name) {
  const auto found = stored.tensors.find(name);
  if (found == stored.tensors.end()) {
    reject(stored.path, fmt::format("it has no tensor {}", in_quotes(name)),
           advice_for_missing(name, stored.tensors));
  }
  return from_source(found->second);
}

std::vector<Tensor> tensors_like(const Stored& stored, const std::vector<std::string>& names,
                                 const std::vector<Tensor>& models) {
  const OpScope scope("load");
  const std::vector<lazy::Binding> bindings = lazy::bindings_of(models);
  std::vector<Tensor> tensors;
  std::vector<size_t> plain;  // not under jit or grad
  lazy::Values values;
  for (size_t i = 0; i < models.size(); ++i) {
    tensors.push_back(typed_like(stored, names.at(i), models[i]));
    if (bindings[i].value->lineage.is_transformed()) {
      tensors[i] = laid_out_like(tensors[i], models[i]);
    } else {
      plain.push_back(i);
      values.push_back(lazy::resolve(bindings[i].value));
    }
  }
  const std::vector<lazy::Contents> foreseen = execution::foresee(values);
  for (size_t i = 0; i < plain.size(); ++i) {
    tensors[plain[i]] = laid_out_as(tensors[plain[i]], bindings[plain[i]], foreseen[i]);
  }
  return tensors;
}

std::map<std::string, std::string> unsupported_dtypes(const Stored& stored) {
  std::map<std::string, std::string> dtypes;
  for (const auto& [name, source] : stored.tensors) {
    if (const std::optional<std::string> dtype = unsupported_dtype(*source)) dtypes[name] = *dtype;
  }
  return dtypes;
}

// The work is cut along the stored shards, so that no block is read for a few of its columns.
void read_share(const Stored& stored, const std::vector<std::string>& names, int part, int parts) {
  constexpr int64_t kPieceBytes = 64 << 20;
  Ints loads(parts);
  std::set<std::string> seen;
  for (const std::string& given : names) {
    const auto original = stored.same_as.find(given);
    const std::string& name = original != stored.same_as.end() ? original->second : given;
    const auto found = stored.tensors.find(name);
    if (found == stored.tensors.end() || !seen.insert(name).second) continue;
    const TensorType& type = found->second->type();
    std::vector<Box> shards = {whole_box(type.shape)};
    if (const auto cuts = stored.cuts.find(name); cuts != stored.cuts.end()) {
      const Grid grid(cuts->second);
      shards.clear();
      for (int64_t shard = 0; shard < grid.size(); ++shard) shards.push_back(grid.box(shard));
    }
    for (const Box& shard : shards) {
      for (const Box& piece : slabs_of(shard, kPieceBytes / size_of(type.dtype))) {
        const auto reader = std::min_element(loads.begin(), loads.end());
        *reader += element_count(piece) * size_of(type.dtype);
        if (reader - loads.begin() == part) read_and_discard(*found->second, piece);
      }
    }
  }
}

void read_everything(const Stored& stored) { read_share(stored, names_of(stored), 0, 1); }

std::vector<std::string> names_of(const Stored& stored) {
  std::vector<std::string> names;
  names.reserve(stored.tensors.size());
  for (const auto& [name, source] : stored.tensors) names.push_back(name);
  return names;
}

}  // namespace shardwise::formats
