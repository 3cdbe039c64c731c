#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "execution/computation.h"
#include "program/names.h"

// Keeps a launch within its Computation's memory limit, with what it holds beside its Program.
namespace shardwise::execution {

struct LimitedLaunch {
  const Computation& computation;
  const Values& inputs;
  const std::vector<Contents>& contents;
  HeldTensors held;

  // The compiler trades memory for speed up to the limit. If that left too little for `held`, this
  // compiles again with those bytes reserved.
  CompiledPtr with_headroom(CompiledPtr compiled) const;

  struct Attempt {
    CompiledPtr compiled;
    std::optional<int64_t> vendor_peak;
    bool fits = false;
  };

  // A plan may fill the limit, and the plugin then need a little more. So that much is reserved
  // too, and the compiler asked again. With `agrees`, the processes of a job go by the largest of
  // their plugins' figures, and the caller has the Turn.
  Attempt within_limit(CompiledPtr compiled, bool agrees) const;

  // The error for an attempt that does not fit. Its message starts with `name`, says that `subject`
  // needs the peak, and ends with `way_out`.
  MemoryLimitError refusal(std::string_view name, const Attempt& failed, std::string_view subject,
                           std::string_view way_out, const PortNames& names = {}) const;
};

}  // namespace shardwise::execution
