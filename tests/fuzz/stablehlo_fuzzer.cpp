#include <algorithm>
#include <array>
#include <cctype>
#include <cstdint>
#include <random>
#include <vector>

#include "shardwise/stablehlo.h"
#include "support.h"

void shardwise::fuzz::take(std::string_view input) { from_stablehlo(std::string(input)); }

namespace {

constexpr std::array<std::string_view, 12> kNumbers = {"0",
                                                       "1",
                                                       "2",
                                                       "3",
                                                       "5",
                                                       "-1",
                                                       "-7",
                                                       "64",
                                                       "65536",
                                                       "2147483648",
                                                       "9223372036854775807",
                                                       "-9223372036854775808"};

// The runs of characters that `is_part` accepts.
template <class Predicate>
std::vector<std::string_view> runs_in(std::string_view text, Predicate is_part) {
  std::vector<std::string_view> runs;
  for (auto at = text.begin(); (at = std::find_if(at, text.end(), is_part)) != text.end();) {
    const auto end = std::find_if_not(at, text.end(), is_part);
    runs.emplace_back(at, end);
    at = end;
  }
  return runs;
}

}  // namespace

extern "C" size_t LLVMFuzzerMutate(uint8_t* data, size_t size, size_t max_size);

// Changed bytes seldom get past the grammar to the rules of the ops. So most changes swap a number
// for another, or a word for another of the module's, in one place or in all.
extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t max_size,
                                          unsigned seed) {
  std::mt19937 random(seed);
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const bool swaps_numbers = random() % 2 == 0;
  const std::vector<std::string_view> tokens = runs_in(text, [&](unsigned char letter) {
    return swaps_numbers ? std::isdigit(letter) != 0 : std::isalnum(letter) != 0 || letter == '_';
  });
  if (tokens.empty() || random() % 4 == 0) return LLVMFuzzerMutate(data, size, max_size);

  const auto pick = [&](const auto& list) { return list[random() % list.size()]; };
  const std::string_view old = pick(tokens);
  const std::string_view replacement = swaps_numbers ? pick(kNumbers) : pick(tokens);
  const bool is_everywhere = random() % 3 == 0;
  std::string changed;
  const char* rest = text.begin();
  for (const std::string_view token : tokens) {
    if (is_everywhere ? token != old : token.data() != old.data()) continue;
    changed.append(rest, token.begin()).append(replacement);
    rest = token.end();
  }
  changed.append(rest, text.end());
  return changed.copy(reinterpret_cast<char*>(data), max_size);
}
