#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "lazy/value.h"
#include "program/pipeline/pipeline.h"

// How the processes of a job make sure that they do the same work on the same values. Before each
// launch they hold a *round*: all send a hash of what they are about to do, and compare. A single
// process calls nothing here.
namespace shardwise::execution {

using namespace lazy;

using Words = std::vector<uint64_t>;

// Lasts from a round until its work is queued, so that all processes queue work in one order.
// StateError if another thread has the turn.
class Turn {
 public:
  Turn();
  ~Turn();
  Turn(const Turn&) = delete;
  Turn& operator=(const Turn&) = delete;
};

// While this object lives, this thread's rounds also compare the order of `names`, which are those
// of the leaves of a tree. Content ids cannot tell whether the processes joined matching shards, as
// with from_shards in a loop over a set, but the keys under which they keep the results can.
class LeafOrder {
 public:
  explicit LeafOrder(const std::vector<std::string>& names);
  ~LeafOrder();
  LeafOrder(const LeafOrder&) = delete;
  LeafOrder& operator=(const LeafOrder&) = delete;

  struct Hashes {
    uint64_t names = 0;  // in any order
    uint64_t order = 0;
  };

 private:
  Hashes outer_;
};

// Holds a round, and returns the `mine` of each process. PeerError unless all come to do
// `what`, with this hash of the details, and with the same values for `inputs`.
std::vector<Words> agree_on(std::string_view what, uint64_t details,
                            const std::vector<Contents>& inputs, const Words& mine = {});

// Holds a round, and returns whether `is_so` is true in every process.
bool all_agree(std::string_view what, const std::vector<Contents>& inputs, bool is_so);

// The content id of a virtual or resident value. A virtual value's id is its source's fingerprint.
// The id stays with the value on the devices, so that a batch that was uploaded in the background
// is compared at its first use.
uint64_t content_id_of(const Contents& contents);

struct Difference {
  size_t input = 0;
  Words content_ids;  // by process
};

// Reads the inputs, and gives equal content ids to those that have the same elements in all
// processes though they come from different files. Returns the first input that really differs, or
// nothing if none does or the processes have different numbers of inputs.
std::optional<Difference> reconcile_content_ids(const std::vector<Contents>& inputs);

// The content id for result `index` of the last round's work.
uint64_t new_content_id(size_t index);

// A hash of all that decides which messages a run of `program` sends.
uint64_t hash_of(const Program& program);
uint64_t hash_of(const Pipeline& pipeline);

// Those of `values` that every process has among its own.
Values common_to_all(std::string_view what, const Values& values);

}  // namespace shardwise::execution
