#include "formats/stored.h"

#include <fmt/core.h>

#include <filesystem>

#include "formats/checkpoint_reader.h"
#include "formats/grid.h"
#include "formats/json.h"
#include "formats/model_folder.h"
#include "formats/npy.h"
#include "runtime/interrupt.h"
#include "tensor/evaluate.h"
#include "tensor/impl.h"
#include "tensor/patchwork.h"
#include "tensor/placement.h"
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
  if (tensor.dtype() == model.dtype()) return tensor;
  return read_through(record(ir::ops::convert, {tensor}, {{"dtype", model.dtype()}}));
}

// Only the layout is taken, so the result is real even if the model is a placeholder, and keeps
// nothing of the model alive.
Tensor laid_out_as(const Tensor& tensor, const lazy::Binding& model,
                   const lazy::Contents& foreseen) {
  const lazy::Value& value = *lazy::resolve(model.value);
  std::optional<Sharding> layout = model.annotation;
  if (!layout || !lazy::is_exact(*layout)) {
    lazy::check_not_escaped("load", value);
    if (value.placement) layout = value.placement;
    if (foreseen.resident && value.lineage.mesh) layout = foreseen.resident->sharding;
  }
  if (!layout) return tensor;
  return lazy::make_tensor({lazy::place(lazy::value_of(tensor), *layout), model.annotation});
}

}  // namespace

Stored open_stored(const std::string& path) {
  if (contains(path, '\0')) reject(path, "no file has a NUL in its name", "Check the path");
  if (is_checkpoint(path)) return open_checkpoint(path);
  if (!path.ends_with(".npy") || std::filesystem::is_directory(path))
    return {path, open_weights(path)};
  const std::string name(kNpyTensor);
  return {path, {{name, open_npy(path)}}, {{"tensor", name}}};
}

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
  const std::vector<lazy::Contents> foreseen = lazy::foresee(values);
  for (size_t i = 0; i < plain.size(); ++i) {
    tensors[plain[i]] = laid_out_as(tensors[plain[i]], bindings[plain[i]], foreseen[i]);
  }
  return tensors;
}

void read_everything(const Stored& stored) {
  constexpr int64_t kSlabBytes = 8 << 20;
  std::vector<std::byte> slab;
  for (const auto& [name, source] : stored.tensors) {
    if (stored.same_as.contains(name)) continue;
    const int64_t count = element_count(source->type().shape);
    const int64_t step = kSlabBytes / size_of(source->type().dtype);
    slab.resize(std::max(std::ssize(slab), std::min(source->type().bytes(), kSlabBytes)));
    for (int64_t done = 0; done < count; done += step) {
      const Range run{done, std::min(done + step, count)};
      for (const Box& box : boxes_of_run(whole_box(source->type().shape), run)) {
        source->read(box, slab.data());
      }
      check_interrupt();
    }
  }
}

}  // namespace shardwise::formats
