#pragma once

#include "shardwise/processes.h"

// This process's place in its job, as the launcher's environment gives it.
namespace shardwise {

// Holds the id of the process that has joined the job. Its children inherit the launcher's
// variables, and learn from this one that they are not members.
constexpr const char* kJobMemberVariable = "SHARDWISE_JOB_MEMBER";

inline bool is_in_job() { return process_count() > 1; }

// The process in which a device lives.
inline int process_of(int device) { return device % process_count(); }

}  // namespace shardwise
