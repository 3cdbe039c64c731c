#include "execution/memory_limit.h"

#include <algorithm>

#include "base/error.h"
#include "base/job.h"
#include "lazy/scopes.h"
#include "runtime/processes/rendezvous.h"

namespace shardwise::execution {
namespace {

constexpr int kPluginRetries = 2;

// The processes of a job must all refuse a launch or all accept it, but their figures may differ,
// and a process with no device in the mesh has none.
std::optional<int64_t> vendor_peak_of(const Compiled& compiled, bool agrees) {
  if (!compiled.mesh().plugin()) return std::nullopt;
  const std::optional<int64_t> own = compiled.compile_on_plugin();
  if (!agrees || !is_in_job()) return own;
  const std::string mine = std::to_string(own.value_or(-1));
  int64_t largest = -1;
  for (const std::string& figure : rendezvous(Channel::Main, "jit", mine, current_source())) {
    largest = std::max<int64_t>(largest, std::stoll(figure));
  }
  return largest >= 0 ? std::optional(largest) : std::nullopt;
}

}  // namespace

CompiledPtr LimitedLaunch::with_headroom(CompiledPtr compiled) const {
  const std::optional<int64_t>& limit = computation.memory_limit();
  if (!limit || compiled->planned_peak > *limit || compiled->peak_with(held) <= *limit) {
    return compiled;
  }
  const int64_t reserved = DeviceBytes(compiled->mesh(), held).most();
  return computation.own_program_for(inputs, contents, reserved);
}

LimitedLaunch::Attempt LimitedLaunch::within_limit(CompiledPtr compiled, bool agrees) const {
  const int64_t limit = computation.memory_limit().value();
  compiled = with_headroom(std::move(compiled));
  const bool plan_fits = compiled->peak_with(held) <= limit;
  for (int retries = 0;; ++retries) {
    const std::optional<int64_t> vendor_peak = vendor_peak_of(*compiled, agrees);
    const int64_t peak = compiled->peak_with(held, vendor_peak);
    if (peak <= limit || !plan_fits || retries == kPluginRetries) {
      return {std::move(compiled), vendor_peak, peak <= limit};
    }
    compiled = computation.own_program_for(inputs, contents, peak - compiled->planned_peak);
  }
}

MemoryLimitError LimitedLaunch::refusal(std::string_view name, const Attempt& failed,
                                        std::string_view subject, std::string_view way_out,
                                        const PortNames& names) const {
  const CompiledPtr compiled = with_headroom(computation.own_program_for(inputs, contents));
  const int64_t planned = compiled->peak_with(held);
  const int64_t peak = compiled->peak_with(held, failed.vendor_peak);
  const int64_t limit = computation.memory_limit().value();
  return MemoryLimitError(
      fmt::format(
          "{}: the {} {} ({} bytes) on one device, but memory_limit is {} ({} bytes). The largest "
          "tensors at {}:\n{}\n{}, or raise the limit. The error's plan has the details.",
          name, failed.vendor_peak ? "program that the plugin has compiled needs" : subject,
          bytes_to_string(peak), peak, bytes_to_string(limit), limit,
          failed.vendor_peak ? "the plan's own peak of " + bytes_to_string(planned) : "that peak",
          compiled->largest_tensors(names, held), way_out),
      std::make_shared<const Plan>(compiled->plan(names, held)));
}

}  // namespace shardwise::execution
