#pragma once

#include <exception>
#include <string_view>

#include "lazy/value.h"
#include "shardwise/tensor.h"

// Turns recorded nodes into launches. Nothing here waits for a result. Errors start with `name`.
namespace shardwise::execution {

using namespace lazy;

// StateError for a tracer, a placeholder or a donated value.
void check_has_value(std::string_view name, const Value& value);

// Launches the work that these values need, as one Program for each list of devices. Virtual values
// stay virtual.
void compute(std::string_view name, const Values& values);

// The same, where each value is wanted in one of these layouts. Those on a pipeline are computed on
// the stage that is wanted.
void compute_for(std::string_view name, const Values& values, const std::vector<Sharding>& wanted);

// Whether the value is virtual, and bound to a pipeline but to none of its stages. It is uploaded
// when work first needs it, and not by `sync` or ahead of time.
bool awaits_its_stage(const ValuePtr& value);

// The same, but virtual values are uploaded: to their upload layout, or else to one device.
void make_resident(std::string_view name, const Values& values);
ResidentPtr resident_of(std::string_view name, const ValuePtr& value);

// Uploads a virtual value without the other processes, as a loader's thread must. They compare it
// at its first use.
void upload(const ValuePtr& value);

// Launches those of these pending values that can run, and that in a job every process has.
// Returns the first error.
std::exception_ptr launch_pending(std::string_view name, const Values& values);

// Notes that the user has been told why `value` cannot run, so that sync_all passes it over.
void mark_refused(const ValuePtr& value);

// Where these values, which are not aliases, would be after `compute`. It runs nothing, and
// compiles only to learn a layout on a mesh. What is on no mesh, and may go anywhere, stays as it
// is.
std::vector<Contents> foresee(const Values& values);

// Whether `sync` would have nothing to launch, wait for or raise.
bool are_finished(const std::vector<Tensor>& tensors);

// Launches all that is pending, if a graph has grown to kFlushCount, and whatever holds much memory
// only by being pending. What cannot run is left for whoever reads it to hear about.
void flush_if_due();

}  // namespace shardwise::execution
