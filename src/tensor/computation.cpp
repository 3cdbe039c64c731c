#include "tensor/computation.h"

#include "base/error.h"

namespace shardwise::lazy {
namespace {

std::vector<Contents> contents_of_all(const Values& values) {
  std::vector<Contents> contents;
  contents.reserve(values.size());
  const auto lock = lock_graph();
  for (const ValuePtr& value : values) contents.push_back(value->contents);
  return contents;
}

Mesh home_of_largest(const Values& inputs, const std::vector<Contents>& contents) {
  const Resident* home = nullptr;
  int64_t largest = -1;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const int64_t bytes = inputs[i]->type->bytes();
    if (bytes <= largest || (!contents[i].resident && bytes <= kMaxPackedBytes)) continue;
    largest = bytes;
    home = contents[i].resident.get();
  }
  return home != nullptr ? home->sharding.mesh() : Mesh();
}

bool lies_on(const Contents& contents, const Mesh& mesh) {
  return contents.resident && contents.resident->sharding.mesh().has_same_devices(mesh);
}

compiler::Input describe(const Value& value, const Contents& contents, const Mesh& mesh) {
  if (lies_on(contents, mesh)) return {.sharding = contents.resident->sharding};
  if (contents.resident) return {};
  ensure(contents.source != nullptr, "an input is launched before it is computed");
  return {.sharding = value.placement,
          .packed = !value.placement && value.type->bytes() <= kMaxPackedBytes};
}

}  // namespace

Computation::Computation(ir::Graph graph, std::optional<Mesh> mesh)
    : graph_(std::move(graph)), key_(key_of(graph_)), mesh_(std::move(mesh)) {}

std::shared_ptr<const Compiled> Computation::program_for(
    const Mesh& mesh, const std::vector<compiler::Input>& inputs) const {
  std::shared_ptr<const Compiled> previous;
  {
    const auto lock = lock_graph();
    previous = last_;
  }
  if (previous && previous->serves(mesh, inputs)) return previous;
  std::shared_ptr<const Compiled> compiled = find_or_compile(key_, graph_, mesh, inputs);
  const auto lock = lock_graph();
  last_ = compiled;
  return compiled;
}

std::vector<ResidentPtr> Computation::launch(const Values& inputs) const {
  const std::vector<Contents> contents = contents_of_all(inputs);
  const Mesh mesh = mesh_ ? *mesh_ : home_of_largest(inputs, contents);
  std::vector<compiler::Input> described;
  described.reserve(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    described.push_back(describe(*inputs[i], contents[i], mesh));
  }

  const std::shared_ptr<const Compiled> compiled = program_for(mesh, described);
  const Program& program = compiled->executable->program();
  std::vector<ArrayPtr> arrays(inputs.size());
  std::vector<std::byte> packed(program.packed_bytes);
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Program::Port& port = program.inputs[i];
    if (port.packed_offset) {
      contents[i].source->read(whole_box(port.type.shape), packed.data() + *port.packed_offset);
    } else if (lies_on(contents[i], mesh)) {
      arrays[i] = contents[i].resident->array;
    } else {
      arrays[i] = settle(inputs[i], contents[i], compiled->inputs[i])->array;
    }
  }

  arrays = backend().launch(compiled->executable, std::move(arrays), std::move(packed));
  std::vector<ResidentPtr> outputs;
  outputs.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    outputs.push_back(
        std::make_shared<const Resident>(Resident{std::move(arrays[i]), compiled->outputs[i]}));
  }
  return outputs;
}

ResidentPtr settle(const ValuePtr& value, const Contents& contents, const Sharding& sharding) {
  // The same value may be several inputs of one launch, or of another thread's.
  ResidentPtr resident = contents_of(value).resident;
  if (resident && resident->sharding == sharding) return resident;

  ArrayPtr array = contents.source
                       ? backend().upload(*contents.source, sharding.layout())
                       : backend().transfer(contents.resident->array, sharding.layout());
  resident = std::make_shared<const Resident>(Resident{std::move(array), sharding});
  const auto lock = lock_graph();
  if (value->contents.resident == contents.resident) {
    value->contents.resident = resident;
    value->contents.source = nullptr;
  }
  return resident;
}

}  // namespace shardwise::lazy
