#include "backends/cpu/memory/admission.h"

#include <algorithm>
#include <string>
#include <vector>

#include "backends/cpu/memory/cpu_array.h"
#include "base/error.h"

namespace shardwise::cpu {
namespace {

constexpr size_t kTensorsNamed = 3;
constexpr std::string_view kWayOut =
    "Use smaller tensors, split those that are replicated, or drop those that are no longer "
    "needed.";

struct Tensor {
  const TensorType* type = nullptr;
  int64_t bytes = 0;  // over all devices
  Source source;
};

bool fits(int64_t bytes, const Allocator& allocator, WorkQueue& queue) {
  if (bytes > allocator.limit()) return false;
  if (bytes <= allocator.limit() - allocator.live_and_promised_bytes()) return true;
  queue.drain();
  return bytes <= allocator.limit() - allocator.live_bytes();
}

// Returns " Largest: float32 of shape (8, 768), 24.0 KiB (train.py:12); ...", or "" for no tensors.
std::string describe_largest(std::vector<Tensor> tensors) {
  std::stable_sort(tensors.begin(), tensors.end(),
                   [](const Tensor& a, const Tensor& b) { return a.bytes > b.bytes; });
  tensors.resize(std::min(tensors.size(), kTensorsNamed));
  std::string text;
  for (const Tensor& tensor : tensors) {
    text += fmt::format("{} {} of shape {}, {}", text.empty() ? " Largest:" : ";",
                        name_of(tensor.type->dtype), to_string(tensor.type->shape),
                        bytes_to_string(tensor.bytes));
    if (tensor.source.is_known()) text += fmt::format(" ({})", tensor.source.to_string());
  }
  return text.empty() ? text : text + ".";
}

void add_tensors(const Program& program, std::vector<Tensor>& tensors) {
  const ir::Graph& graph = program.graph;
  for (ir::ValueId value = 0; value < graph.value_count(); ++value) {
    const Storage::Kind kind = program.storage[value].kind;
    if (kind != Storage::Kind::Output && kind != Storage::Kind::Temporary) continue;
    tensors.push_back({&graph.type(value), total_bytes(graph.dtype(value), graph.layout(value)),
                       graph.producer(value).source});
  }
}

[[noreturn]] void refuse(std::string_view op, int64_t bytes, const Mesh& mesh,
                         std::vector<Tensor> tensors, const Allocator& allocator) {
  fail<MemoryLimitError>(
      "{}: this needs {} over {} device{}, but the machine has {}, of which tensors hold {}.{} {}",
      op, bytes_to_string(bytes), mesh.size(), mesh.size() == 1 ? "" : "s",
      bytes_to_string(allocator.limit()), bytes_to_string(allocator.live_bytes()),
      describe_largest(std::move(tensors)), kWayOut);
}

}  // namespace

void check_fits(std::string_view op, const TensorType& type, const Layout& layout,
                const Allocator& allocator, WorkQueue& queue) {
  const int64_t bytes = total_bytes(type.dtype, layout);
  if (fits(bytes, allocator, queue)) return;
  refuse(op, bytes, layout.mesh, {{&type, bytes}}, allocator);
}

void check_fits(const Program& program, int64_t needed_bytes, const Allocator& allocator,
                WorkQueue& queue) {
  if (fits(needed_bytes, allocator, queue)) return;
  std::vector<Tensor> tensors;
  add_tensors(program, tensors);
  refuse("launch", needed_bytes, program.mesh, std::move(tensors), allocator);
}

void check_fits(const LoadedPipeline& pipeline, const Allocator& allocator, WorkQueue& queue) {
  if (fits(pipeline.needed_bytes(), allocator, queue)) return;
  std::vector<Tensor> tensors;
  for (const auto& task : pipeline.executables()) add_tensors(task->program(), tensors);
  refuse("launch", pipeline.needed_bytes(), pipeline.pipeline().mesh, std::move(tensors),
         allocator);
}

MemoryLimitError out_of_memory(std::string_view op, std::span<const ArrayPtr> results,
                               const Allocator& allocator) {
  std::vector<Tensor> tensors;
  for (const ArrayPtr& result : results) {
    tensors.push_back({&result->type(), as_cpu(result).bytes()});
  }
  return MemoryLimitError(fmt::format("{}: memory ran out while tensors held {}.{} {}", op,
                                      bytes_to_string(allocator.live_bytes()),
                                      describe_largest(std::move(tensors)), kWayOut));
}

}  // namespace shardwise::cpu
