#pragma once

// A launcher ends the job when a process dies, but tells the others nothing, and knows no stages.
// So each process holds a pipe open, which the next one on its host watches. If the pipe closes
// with nothing in it, the watcher has the launcher's grace period to print a PeerError that names
// the dead process. One that is alone on its host is not watched.
namespace shardwise {

// All processes call this at the same point of the program. Only the first call does anything.
void watch_lifelines();

// This process is about to end, and is not at fault: it is done, or another has failed.
void release_lifeline();

}  // namespace shardwise
