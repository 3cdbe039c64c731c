#pragma once

#include "runtime/backend.h"
#include "shardwise/mesh.h"

namespace shardwise::pjrt {

// A plugin's backend, like its library, lasts as long as the process.
Backend& backend_of(const PjrtBackend& plugin);

// Backend::load, for a Program that the plugin is to schedule within `memory_limit` bytes on a
// device. With none, that is all the memory that a program may use there.
std::shared_ptr<Executable> load_within(const PjrtBackend& plugin,
                                        std::shared_ptr<const Program> program,
                                        std::optional<int64_t> memory_limit);

// Gives the processes that run an executable of a plugin the very same code. All processes of a
// job call it before each launch.
void agree_on_code(Executable& executable);

// The same for the tasks of a pipeline. Once they are agreed, each stage needs only one rendezvous.
void agree_on_code(const std::vector<std::shared_ptr<Executable>>& tasks);

// Of all plugins that have been loaded.
std::vector<Backend*> all_backends();

}  // namespace shardwise::pjrt
