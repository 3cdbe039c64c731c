#include "runtime/processes/shared_failures.h"

#include <sstream>
#include <string>

#include "base/error.h"

namespace shardwise {
namespace {

enum Kind : char { kIndex = 'i', kFormat = 'f', kMemory = 'm', kState = 's', kOther = 'o' };

}  // namespace

std::string encode_failure(const std::exception_ptr& failure) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::exception& error) {
    Kind kind = kOther;
    if (dynamic_cast<const IndexError*>(&error) != nullptr) kind = kIndex;
    if (dynamic_cast<const FormatError*>(&error) != nullptr) kind = kFormat;
    if (dynamic_cast<const MemoryLimitError*>(&error) != nullptr) kind = kMemory;
    if (dynamic_cast<const StateError*>(&error) != nullptr) kind = kState;
    return static_cast<char>(kind) + std::string(error.what());
  }
}

std::exception_ptr decode_failure(const std::string& text) {
  const std::string message = text.substr(1);
  if (text[0] == kIndex) return std::make_exception_ptr(IndexError(message));
  if (text[0] == kFormat) return std::make_exception_ptr(FormatError(message));
  if (text[0] == kMemory) return std::make_exception_ptr(MemoryLimitError(message));
  if (text[0] == kState) return std::make_exception_ptr(StateError(message));
  return std::make_exception_ptr(Error(message));
}

void share_failures(const std::vector<int>& processes, Channel channel,
                    std::vector<std::exception_ptr>& failures, Source where) {
  std::string mine;
  for (size_t i = 0; i < failures.size(); ++i) {
    if (failures[i]) mine += fmt::format("{}{}{}", i, encode_failure(failures[i]), '\0');
  }
  for (const std::string& theirs :
       rendezvous_among(processes, channel, "running queued work", std::move(mine), where)) {
    if (theirs.empty()) continue;
    std::istringstream entries(theirs);
    std::string text;
    for (size_t i = 0; entries >> i && std::getline(entries, text, '\0');) {
      if (!failures.at(i)) failures[i] = decode_failure(text);
    }
  }
}

}  // namespace shardwise
