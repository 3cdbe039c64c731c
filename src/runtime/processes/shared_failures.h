#pragma once

#include <exception>
#include <string>
#include <vector>

#include "base/source.h"
#include "runtime/processes/rendezvous.h"

namespace shardwise {

// An error as a message for another process: a letter for its class, and then its text.
std::string encode_failure(const std::exception_ptr& failure);
std::exception_ptr decode_failure(const std::string& text);

// The work queue of each of these processes calls this, with equally many entries. Where an entry
// is null and another process's is not, it becomes an error with that one's message: one device
// finds a bad index, but the tensor fails everywhere.
void share_failures(const std::vector<int>& processes, Channel channel,
                    std::vector<std::exception_ptr>& failures, Source where);

}  // namespace shardwise
