#pragma once

namespace shardwise {

// The bytes a second that a large message makes between the first and the last process of the job,
// which are the likeliest to be on different hosts. All processes call it together, while they
// divide their cores, and all get the same figure. It takes milliseconds.
double measure_link_bandwidth();

}  // namespace shardwise
