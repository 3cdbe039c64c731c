#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "base/error.h"

namespace shardwise {

// How values combine. Max and Min keep NaN; on bool, Sum and Max are "or", Product and Min "and".
// Merge joins values of which at most one is not all zero bits, exactly, by or-ing their bits.
enum class Reducer : uint8_t { Sum, Product, Max, Min, Merge };

inline constexpr std::array<std::string_view, 5> kReducerNames = {"sum", "product", "max", "min",
                                                                  "merge"};

inline std::string_view name_of(Reducer reducer) {
  return kReducerNames.at(static_cast<size_t>(reducer));
}

inline Reducer reducer_named(std::string_view name) {
  for (size_t i = 0; i < kReducerNames.size(); ++i) {
    if (kReducerNames[i] == name) return static_cast<Reducer>(i);
  }
  fail<Error>("there is no reducer named \"{}\".", name);
}

}  // namespace shardwise
