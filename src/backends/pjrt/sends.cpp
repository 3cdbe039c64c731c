#include "backends/pjrt/sends.h"

#include <algorithm>
#include <utility>

#include "backends/pjrt/module/padding.h"
#include "backends/pjrt/runs.h"
#include "base/error.h"
#include "base/job.h"

namespace shardwise::pjrt {
namespace {

constexpr size_t kMaxPermutes = 1024;

}  // namespace

bool Sender::copies(const Mesh& from, const Mesh& to) const {
  return has_copies_ &&
         std::ranges::equal(from.devices(), to.devices(), {}, process_of, process_of);
}

void Sender::prepare(const LoadedPipeline& loaded, const Pipeline::Transfer& transfer) {
  if (copies(loaded.stage(transfer.from_stage), loaded.stage(transfer.to_stage))) return;
  permute_for(loaded, transfer);
}

std::shared_ptr<const Sender::Permute> Sender::permute_for(const LoadedPipeline& loaded,
                                                           const Pipeline::Transfer& transfer) {
  const Mesh& from = loaded.stage(transfer.from_stage);
  const Mesh& to = loaded.stage(transfer.to_stage);
  Hasher key;
  key.add(from.hash()).add(to.hash());
  ir::Types blocks;
  for (const int index : transfer.reads) {
    const Pipeline::Buffer& buffer = loaded.pipeline().buffers[index];
    blocks.push_back({buffer.type.dtype, padded_shape(buffer.layout)});
    key.add(static_cast<int>(buffer.type.dtype)).add(blocks.back().shape);
  }
  {
    const std::lock_guard lock(mutex_);
    if (const auto found = permutes_.find(key.digest()); found != permutes_.end()) {
      return found->second;
    }
  }
  const auto made = std::make_shared<const Permute>(
      Permute{client_.compile("pipeline", send_module(blocks, from.devices(), to.devices())),
              client_.compile("pipeline", blank_module(blocks, to.devices()))});
  const std::lock_guard lock(mutex_);
  if (permutes_.size() >= kMaxPermutes) permutes_.erase(permutes_.begin());
  return permutes_[key.digest()] = made;
}

bool Sender::try_to_copy(const Mesh& from, const Mesh& to, const std::vector<ArrayPtr>& sources,
                         const std::vector<ArrayPtr>& results) {
  for (int position = 0; position < from.size(); ++position) {
    const int device = to.devices()[position];
    if (!is_own_device(device)) continue;
    for (size_t i = 0; i < sources.size(); ++i) {
      Buffer copy = client_.copy(as_pjrt(sources[i]).written_on(from.devices()[position]), device);
      if (!copy) return has_copies_ = false;
      *as_pjrt(results[i]).buffer_on(device) = std::move(copy);
    }
  }
  return true;
}

std::optional<Sender::Started> Sender::send(const LoadedPipeline& loaded,
                                            const Pipeline::Transfer& transfer,
                                            const std::vector<ArrayPtr>& sources,
                                            const std::vector<ArrayPtr>& results) {
  const Mesh& from = loaded.stage(transfer.from_stage);
  const Mesh& to = loaded.stage(transfer.to_stage);
  if (copies(from, to) && try_to_copy(from, to, sources, results)) return std::nullopt;

  const std::shared_ptr<const Permute> code = permute_for(loaded, transfer);
  const Run blanks =
      client_.execute("pipeline", code->blanks,
                      std::vector<std::vector<abi::Buffer*>>(code->blanks.devices.size()));
  std::vector<std::vector<abi::Buffer*>> arguments;
  for (const int device : from.devices()) {
    if (!is_own_device(device)) continue;
    std::vector<abi::Buffer*>& list = arguments.emplace_back();
    for (const ArrayPtr& source : sources) list.push_back(as_pjrt(source).written_on(device).get());
  }
  for (const std::vector<Buffer>& own : blanks.results) {
    std::vector<abi::Buffer*>& list = arguments.emplace_back();
    for (const Buffer& blank : own) list.push_back(blank.get());
  }
  Run run = client_.execute("pipeline", code->permute, arguments);
  take_results(code->permute, run, results);
  return Started{std::move(run.ends), code};
}

}  // namespace shardwise::pjrt
