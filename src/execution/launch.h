#pragma once

#include <functional>

#include "execution/donation.h"
#include "execution/program_cache.h"
#include "lazy/value.h"

namespace shardwise::execution {

using namespace lazy;

// Takes the donors' tensors, and returns `is_spent` as it then stands.
using TakeDonors = std::function<std::vector<bool>(Handover&)>;

// Queues a run and returns its outputs. Inputs are resident or virtual, and not aliases; each is
// brought to its port. An input that is bound to no other layout then stays there.
//
// `is_spent` says, by input, that nothing can reach the value once this returns. Only such a
// donor's memory is overwritten, and only if no other value shares it; any other gives a copy. If
// this throws, every input still has its value.
//
// `take_donors` is called once all copying and waiting is done, and nothing is interrupted after
// it. So a signal handler finds the donors whole.
std::vector<ResidentPtr> launch_on(const Compiled& compiled, const Values& inputs,
                                   const std::vector<bool>& is_spent,
                                   const TakeDonors& take_donors = nullptr);

// The same, where the processes of a job may each have another Program for the work that has this
// hash. If they do, nothing is launched in any of them.
std::optional<std::vector<ResidentPtr>> launch_if_common(uint64_t work, const Compiled& compiled,
                                                         const Values& inputs,
                                                         const std::vector<bool>& is_spent,
                                                         const TakeDonors& take_donors);

// Whether a donor gives its own memory, and not a copy. `contents` is the caller's copy of the
// donor's contents.
bool is_overwritten(const Value& donor, const Contents& contents, const Sharding& port,
                    bool is_spent);

// Copies a virtual or resident value to new memory in `sharding`. If that leaves the stage open, it
// is the one whose `turn` it is, provisionally.
ResidentPtr resident_copy(const Contents& contents, const Sharding& sharding, int64_t turn = 0);

// Puts `value`, which has these contents, in `sharding`, where it then stays.
ResidentPtr settle(const ValuePtr& value, const Contents& contents, const Sharding& sharding,
                   int64_t turn = 0);

}  // namespace shardwise::execution
