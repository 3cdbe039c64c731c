#include <fmt/core.h>

#include "formats/json.h"
#include "formats/model_folder.h"
#include "shardwise/io.h"
#include "tensor/record.h"

namespace shardwise {
namespace {

using formats::in_quotes;
using formats::reject;
using formats::StoredTensors;

// Published weights often differ from a model's own names by a prefix, such as "transformer.".
std::string advice_for_missing(const std::string& name, const StoredTensors& stored) {
  for (const auto& [other, source] : stored) {
    if (other.ends_with("." + name) || name.ends_with("." + other)) {
      return fmt::format("It has {}: use that name", in_quotes(other));
    }
  }
  return "Leave it out of `like`, or load without `like` to see the names";
}

}  // namespace

NamedTensors load(const std::string& path) {
  NamedTensors tensors;
  for (const auto& [name, source] : formats::open_weights(path)) {
    tensors.emplace(name, from_source(source));
  }
  return tensors;
}

NamedTensors load(const std::string& path, const NamedTensors& like) {
  const OpScope scope("load");
  const StoredTensors stored = formats::open_weights(path);
  NamedTensors tensors;
  for (const auto& [name, model] : like) {
    const auto found = stored.find(name);
    if (found == stored.end()) {
      reject(path, fmt::format("it has no tensor {}", in_quotes(name)),
             advice_for_missing(name, stored));
    }
    const TensorType& type = found->second->type();
    if (type.shape != model.shape()) {
      reject(path,
             fmt::format("tensor {} has shape {}, but `like` has {}", in_quotes(name),
                         to_string(type.shape), to_string(model.shape())),
             "Give `like` the stored shape");
    }
    Tensor tensor = from_source(found->second);
    if (type.dtype != model.dtype()) {
      tensor = record(ir::ops::convert, {tensor}, {{"dtype", model.dtype()}});
    }
    tensors.emplace(name, laid_out_like(tensor, model));
  }
  return tensors;
}

}  // namespace shardwise
