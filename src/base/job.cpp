#include "base/job.h"

#include <unistd.h>

#include <array>
#include <charconv>
#include <cstdlib>
#include <optional>
#include <string_view>
#include <utility>

namespace shardwise {
namespace {

struct Place {
  int index = 0;
  int count = 1;
};

// Open MPI's mpirun, MPICH's, and srun. A batch script has SLURM_NTASKS too, but is no step.
constexpr std::array<std::pair<const char*, const char*>, 3> kLauncherVariables = {{
    {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"},
    {"PMI_RANK", "PMI_SIZE"},
    {"SLURM_PROCID", "SLURM_STEP_NUM_TASKS"},
}};

std::optional<int> number_in(const char* variable) {
  const char* value = std::getenv(variable);
  const std::string_view text = value != nullptr ? value : "";
  int number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return number;
}

Place find_place() {
  if (number_in(kJobMemberVariable).value_or(getpid()) != getpid()) return {};
  for (const auto& [index_variable, count_variable] : kLauncherVariables) {
    const std::optional<int> index = number_in(index_variable);
    const std::optional<int> count = number_in(count_variable);
    if (index && count && *index >= 0 && *index < *count) return {*index, *count};
  }
  return {};
}

const Place& place() {
  static const Place found = find_place();
  return found;
}

}  // namespace

int process_index() { return place().index; }
int process_count() { return place().count; }

}  // namespace shardwise
