#pragma once

// This process's place in its job. With no launcher it is process 0 of 1.
namespace shardwise {

int process_index();
int process_count();

// The process in which a device lives.
inline int process_of(int device) { return device % process_count(); }

}  // namespace shardwise
