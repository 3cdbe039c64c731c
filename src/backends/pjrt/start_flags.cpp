#include "backends/pjrt/start_flags.h"

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <string_view>

#include "backends/pjrt/discovery.h"

namespace shardwise::pjrt {
namespace {

constexpr const char* kVariable = "XLA_FLAGS";
constexpr std::string_view kLimit = "xla_cpu_collective_call_terminate_timeout_seconds";

bool file_holds(const std::string& path, std::string_view text) {
  std::ifstream file(path, std::ios::binary);
  std::string chunk(size_t{1} << 20, '\0');
  while (file.read(chunk.data(), std::ssize(chunk)).gcount() > 0) {
    if (memmem(chunk.data(), file.gcount(), text.data(), text.size()) != nullptr) return true;
    file.seekg(-std::ssize(text), std::ios::cur);  // fails, and so ends the loop, after the last
  }
  return false;
}

}  // namespace

StartFlags::StartFlags(const std::string& path) {
  if (const char* flags = std::getenv(kVariable)) previous_ = flags;
  const std::string own = previous_.value_or("");
  const size_t first = own.find_first_not_of(" \t\r\n");
  const bool names_a_file = first != std::string::npos && own[first] != '-';
  // A flag that the plugin does not know would end the process too.
  is_set_ = is_for(path, "cpu") && !names_a_file && file_holds(path, kLimit);
  if (is_set_) setenv(kVariable, ("--" + std::string(kLimit) + "=2000000000 " + own).c_str(), 1);
}

StartFlags::~StartFlags() {
  if (!is_set_) return;
  if (previous_) {
    setenv(kVariable, previous_->c_str(), 1);
  } else {
    unsetenv(kVariable);
  }
}

}  // namespace shardwise::pjrt
