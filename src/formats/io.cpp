#include "shardwise/io.h"

#include "formats/checkpoint_series.h"
#include "formats/save.h"
#include "formats/stored.h"

namespace shardwise {
namespace {

formats::Contents contents_of(const NamedTensors& tensors) {
  formats::Contents contents;
  for (const auto& [name, tensor] : tensors) {
    contents.names.push_back(name);
    contents.tensors.push_back(tensor);
  }
  return contents;
}

NamedTensors all_of(const formats::Stored& stored) {
  NamedTensors tensors;
  for (const auto& [name, source] : stored.tensors) {
    tensors.emplace(name, formats::tensor_named(stored, name));
  }
  return tensors;
}

NamedTensors those_like(const formats::Stored& stored, const NamedTensors& like) {
  const formats::Contents models = contents_of(like);
  const std::vector<Tensor> found = formats::tensors_like(stored, models.names, models.tensors);
  NamedTensors tensors;
  for (size_t i = 0; i < found.size(); ++i) tensors.emplace(models.names[i], found[i]);
  return tensors;
}

}  // namespace

void save(const std::string& path, const NamedTensors& tensors) {
  formats::save_contents(path, contents_of(tensors));
}

NamedTensors load(const std::string& path) { return all_of(formats::open_stored(path)); }

NamedTensors load(const std::string& path, const NamedTensors& like) {
  return those_like(formats::open_stored(path), like);
}

CheckpointManager::CheckpointManager(const std::string& folder, std::optional<int64_t> keep)
    : series_(std::make_shared<formats::CheckpointSeries>(folder, keep)) {}

void CheckpointManager::save(int64_t step, const NamedTensors& tensors) {
  series_->save(step, contents_of(tensors));
}

void CheckpointManager::wait() { series_->wait(); }

std::vector<int64_t> CheckpointManager::steps() const { return series_->steps(); }

NamedTensors CheckpointManager::restore(std::optional<int64_t> step) const {
  return all_of(series_->open(step));
}

NamedTensors CheckpointManager::restore(const NamedTensors& like,
                                        std::optional<int64_t> step) const {
  return those_like(series_->open(step), like);
}

}  // namespace shardwise
