# Parses once, for a whole target, the outside headers that most of its files include, and any that
# are given. A compiler cache does better without that.
function(precompile_common_headers target)
  if(CMAKE_CXX_COMPILER_LAUNCHER)
    return()
  endif()
  target_precompile_headers(${target} PRIVATE
    <algorithm> <array> <atomic> <cmath> <deque> <functional> <map> <memory> <mutex> <numeric>
    <optional> <set> <string> <unordered_map> <variant> <vector> <fmt/format.h> ${ARGN})
endfunction()
