#pragma once

#include <string>

#include "backends/pjrt/abi.h"

namespace shardwise::pjrt {

// Gives a client the job's store, through which its processes find each other. Its keys get
// `prefix`, which must outlive it.
void offer_store(abi::CreateClient& creation, std::string& prefix);

}  // namespace shardwise::pjrt
