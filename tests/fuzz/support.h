#pragma once

#include <string>
#include <string_view>

namespace shardwise::fuzz {

// Each fuzzer defines this. It may throw a shardwise::Error, and nothing else.
void take(std::string_view input);

// A folder of this process's own, which is removed at exit.
const std::string& folder();

// Replaces a file of that folder, and returns its path.
std::string write_file(std::string_view name, std::string_view bytes);

// Cuts `input` at its first NUL. Returns what came before, and leaves what follows.
std::string_view next_field(std::string_view& input);

// Opens a file or a folder as `load` does, and reads all of its tensors.
void load_and_read(const std::string& path);

}  // namespace shardwise::fuzz
