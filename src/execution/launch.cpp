#include "execution/launch.h"

#include <algorithm>

#include "backends/pjrt/pjrt_backend.h"
#include "base/error.h"
#include "base/job.h"
#include "execution/backends.h"
#include "execution/consensus.h"
#include "execution/ownership.h"
#include "execution/save_pins.h"
#include "lazy/layouts.h"
#include "mesh/residence.h"
#include "mesh/stages.h"
#include "runtime/interrupt.h"
#include "runtime/loaded_pipeline.h"
#include "runtime/processes/lifeline.h"
#include "runtime/processes/stage_names.h"

namespace shardwise::execution {
namespace {

ArrayPtr copy_to(const Contents& contents, const Sharding& sharding) {
  if (!contents.source) return transfer(contents.resident->array, sharding.layout());
  return backend_of(sharding.mesh()).upload(*contents.source, sharding.layout());
}

bool lies_in(const Contents& contents, const Sharding& sharding) {
  return contents.resident && contents.resident->sharding == sharding;
}

void set_provisional(const Resident& resident, bool is_provisional) {
  const auto lock = lock_graph();
  resident.is_provisional = is_provisional;
}

// Clears `contents` if the value moves for good. Otherwise a model's first launch would hold all of
// its weights twice.
ArrayPtr array_to_read(const ValuePtr& value, Contents& contents, const Sharding& port,
                       bool is_provisional) {
  if (lies_in(contents, port)) {
    if (port.mesh().stage() && !is_provisional) set_provisional(*contents.resident, false);
    return contents.resident->array;
  }
  const bool may_stay =
      !value->lineage.mesh || satisfies(port, contents.source ? value->upload_layout.value()
                                                              : settled_layout(*contents.resident));
  if (!may_stay) return copy_to(contents, port);
  const ResidentPtr resident = settle(value, contents, port);
  if (is_provisional) set_provisional(*resident, true);
  contents = {};
  return resident->array;
}

// Queues a run as Backend::launch does.
std::vector<ArrayPtr> queue(const Compiled& compiled, std::vector<ArrayPtr> inputs,
                            std::vector<std::byte> packed) {
  Backend& backend = backend_of(compiled.mesh());
  return compiled.pipeline
             ? backend.launch(compiled.loaded_pipeline(), std::move(inputs), std::move(packed))
             : backend.launch(compiled.executable(), std::move(inputs), std::move(packed));
}

void wait_for_turn(const Compiled& compiled) {
  Backend& backend = backend_of(compiled.mesh());
  if (compiled.pipeline) return backend.wait_for_turn(*compiled.loaded_pipeline());
  backend.wait_for_turn(*compiled.executable());
}

void agree_on_code(const Compiled& compiled) {
  if (!compiled.pipeline) return pjrt::agree_on_code(*compiled.executable());
  pjrt::agree_on_code(compiled.loaded_pipeline()->executables());
}

std::vector<Contents> contents_to_launch(const Values& inputs) {
  std::vector<Contents> contents = contents_of(inputs);
  for (const Contents& input : contents) {
    ensure(input.source || input.resident, "an input is launched before it is computed");
  }
  return contents;
}

std::vector<ResidentPtr> launch_as_agreed(const Compiled& compiled, const Values& inputs,
                                          std::vector<Contents> contents,
                                          const std::vector<bool>& is_spent,
                                          const TakeDonors& take_donors) {
  std::vector<ArrayPtr> arrays(inputs.size());
  std::vector<std::byte> packed(compiled.packed_bytes());
  const auto bring_inputs = [&] {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (arrays[i]) continue;
      const Program::Port& port = compiled.input_ports()[i];
      if (compiled.is_donor[i]) {
        if (is_overwritten(*inputs[i], contents[i], compiled.inputs[i], is_spent[i])) continue;
        arrays[i] = copy_to(contents[i], compiled.inputs[i]);
      } else if (!port.packed_offset) {
        arrays[i] = array_to_read(inputs[i], contents[i], compiled.inputs[i],
                                  compiled.is_provisional_input(i));
      } else if (contents[i].resident) {
        const Resident& held = *contents[i].resident;
        const bool is_near = held.sharding.mesh().plugin() == compiled.mesh().plugin() &&
                             is_whole_in_every_process(held.sharding.layout(), port.type.shape);
        arrays[i] =
            is_near ? contents[i].resident->array : copy_to(contents[i], compiled.inputs[i]);
      } else {
        contents[i].source->read(whole_box(port.type.shape), packed.data() + *port.packed_offset);
      }
    }
  };
  const auto bring_donors = [&](const std::vector<bool>& is_still_spent) {
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (arrays[i] || !compiled.is_donor[i]) continue;
      const bool is_free =
          is_overwritten(*inputs[i], contents[i], compiled.inputs[i], is_still_spent[i]);
      arrays[i] = is_free ? contents[i].resident->array : copy_to(contents[i], compiled.inputs[i]);
    }
  };
  const auto launch = [&](bool may_try_again) {
    bring_inputs();
    Handover handover;
    std::optional<InterruptPause> pause;
    if (take_donors) {
      wait_for_turn(compiled);
      const std::vector<bool> is_still_spent = take_donors(handover);
      pause.emplace();
      bring_donors(is_still_spent);
    } else {
      bring_donors(is_spent);
    }
    std::vector<ArrayPtr> results = may_try_again
                                        ? queue(compiled, arrays, packed)
                                        : queue(compiled, std::move(arrays), std::move(packed));
    handover.confirm();
    return results;
  };
  if (is_in_job() && compiled.pipeline) {
    name_stages_of(compiled.mesh());
    watch_lifelines();
  }
  if (is_in_job() && compiled.mesh().plugin()) agree_on_code(compiled);
  const auto launch_beside_save = [&]() -> std::optional<std::vector<ArrayPtr>> {
    try {
      return launch(true);
    } catch (const MemoryLimitError&) {
      wait_for_save_pins();
    }
    // Only local copies are undone, since the other processes may not have had to wait.
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (lies_in(contents[i], compiled.inputs[i])) arrays[i] = nullptr;
    }
    return std::nullopt;
  };

  auto results = has_save_pins() ? launch_beside_save() : std::nullopt;
  arrays = results ? std::move(*results) : launch(false);
  std::vector<ResidentPtr> outputs;
  outputs.reserve(arrays.size());
  for (size_t i = 0; i < arrays.size(); ++i) {
    outputs.push_back(std::make_shared<const Resident>(
        Resident{std::move(arrays[i]), compiled.outputs[i], new_content_id(i),
                 compiled.is_provisional_output(i)}));
  }
  return outputs;
}

}  // namespace

std::vector<ResidentPtr> launch_on(const Compiled& compiled, const Values& inputs,
                                   const std::vector<bool>& is_spent,
                                   const TakeDonors& take_donors) {
  std::vector<Contents> contents = contents_to_launch(inputs);
  const Turn turn;
  if (is_in_job()) agree_on("launch", compiled.hash, contents);
  return launch_as_agreed(compiled, inputs, std::move(contents), is_spent, take_donors);
}

std::optional<std::vector<ResidentPtr>> launch_if_common(uint64_t work, const Compiled& compiled,
                                                         const Values& inputs,
                                                         const std::vector<bool>& is_spent,
                                                         const TakeDonors& take_donors) {
  std::vector<Contents> contents = contents_to_launch(inputs);
  const Turn turn;
  if (is_in_job()) {
    const std::vector<Words> hashes = agree_on("launch", work, contents, {compiled.hash});
    if (std::count(hashes.begin(), hashes.end(), hashes[0]) != std::ssize(hashes)) return {};
  }
  return launch_as_agreed(compiled, inputs, std::move(contents), is_spent, take_donors);
}

bool is_overwritten(const Value& donor, const Contents& contents, const Sharding& port,
                    bool is_spent) {
  if (!is_spent || !lies_in(contents, port)) return false;
  const auto lock = lock_graph();
  return owns_memory(donor, &contents);
}

ResidentPtr resident_copy(const Contents& contents, const Sharding& sharding, int64_t turn) {
  const auto stage = static_cast<int>(turn % stage_count(sharding.mesh()));
  const bool is_open = is_pipeline(sharding.mesh());
  const Sharding placed = is_open ? on_mesh(sharding, stage_of(sharding.mesh(), stage)) : sharding;
  return std::make_shared<const Resident>(
      Resident{copy_to(contents, placed), placed, content_id_of(contents), is_open});
}

ResidentPtr settle(const ValuePtr& value, const Contents& contents, const Sharding& sharding,
                   int64_t turn) {
  // The same value may be several inputs of one launch, or of another thread's.
  ResidentPtr resident = contents_of(value).resident;
  if (resident && resident->sharding == sharding) return resident;

  resident = resident_copy(contents, sharding, turn);
  const auto lock = lock_graph();
  if (value->contents.resident == contents.resident) {
    value->contents.resident = resident;
    value->contents.source = nullptr;
  }
  return resident;
}

}  // namespace shardwise::execution
