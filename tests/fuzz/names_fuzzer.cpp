// The input's first field says what it is: "hardware", "schedule", "microbatches", or else a
// pattern for the names of parameters. The other fields are the word, or those names.

#include "mesh/name_patterns.h"
#include "program/schedule.h"
#include "shardwise/mesh.h"
#include "shardwise/transforms.h"
#include "support.h"

void shardwise::fuzz::take(std::string_view input) {
  const std::string first(next_field(input));
  if (first == "hardware") return static_cast<void>(Hardware::named(input));
  if (first == "schedule") return static_cast<void>(schedule_named(input));
  if (first == "microbatches") return static_cast<void>(Microbatches(input));
  std::vector<std::string> names;
  while (!input.empty()) names.emplace_back(next_field(input));
  for (const std::string& name : names) with_wildcards(name);
  if (!names.empty() && matches_of(first, names).empty()) closest_pattern(first, names);
}
