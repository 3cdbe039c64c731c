#include "backends/pjrt/api.h"

#include <dlfcn.h>
#include <elf.h>

#include <cstring>
#include <fstream>
#include <map>
#include <mutex>

#include "base/error.h"

namespace shardwise::pjrt {
namespace {

constexpr std::array<std::string_view, 17> kCodeNames = {
    "OK",        "CANCELLED",      "UNKNOWN",           "INVALID_ARGUMENT",   "DEADLINE_EXCEEDED",
    "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION",
    "ABORTED",   "OUT_OF_RANGE",   "UNIMPLEMENTED",     "INTERNAL",           "UNAVAILABLE",
    "DATA_LOSS", "UNAUTHENTICATED"};

void* const* functions_of(const abi::Table& table) {
  return reinterpret_cast<void* const*>(&table + 1);
}

// The loader would map what an interrupted download lacks, and touching that ends the process.
bool is_cut_short(const std::string& path) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const auto size = static_cast<uint64_t>(file.tellg());
  Elf64_Ehdr header{};
  file.seekg(0).read(reinterpret_cast<char*>(&header), sizeof header);
  if (!file || std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0) return false;
  return header.e_ident[EI_CLASS] == ELFCLASS64 &&
         size < header.e_shoff + uint64_t{header.e_shnum} * header.e_shentsize;
}

const abi::Table& table_of(const std::string& path) {
  const auto refuse = [&](std::string_view cause) {
    fail<FormatError>(
        "PjrtBackend: {} is no PJRT plugin: {}. Give a plugin's shared library, or the name of an "
        "installed one, such as \"cpu\" or \"cuda\".",
        path, cause);
  };
  if (is_cut_short(path)) refuse("it is cut short");
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    const std::string cause = dlerror();
    // The loader's message starts with the file that it could not open.
    if (cause.starts_with(path) || cause.find("cannot open shared") == std::string::npos) {
      refuse(cause);
    }
    fail<FormatError>(
        "PjrtBackend: the plugin {} needs a library that is missing: {}. Install that library, or "
        "add its folder to LD_LIBRARY_PATH.",
        path, cause);
  }
  const auto get = reinterpret_cast<const abi::Table* (*)()>(dlsym(library, "GetPjrtApi"));
  if (get == nullptr) refuse("it does not export GetPjrtApi");
  const abi::Table* table = get();
  if (table == nullptr || table->header.size < sizeof(abi::Table)) refuse("it has no version");

  if (table->major != abi::kMajorVersion) {
    fail<FormatError>(
        "PjrtBackend: {} has version {}.{} of the PJRT API, but Shardwise calls {}.x. Use a plugin "
        "of that version.",
        path, table->major, table->minor, abi::kMajorVersion);
  }
  if (const size_t slots = (table->header.size - sizeof(abi::Table)) / sizeof(void*);
      slots < abi::kSlotsUsed) {
    fail<FormatError>(
        "PjrtBackend: {} is too old: its PJRT API {}.{} has {} functions, and Shardwise needs {}. "
        "Use a later plugin.",
        path, table->major, table->minor, slots, abi::kSlotsUsed);
  }
  return *table;
}

}  // namespace

const Api& Api::load(const std::string& path) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<const abi::Table*, Api>;  // outlives buffers at exit
  const abi::Table& table = table_of(path);
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find(&table); found != loaded.end()) return found->second;
  const Api api(table, path.substr(path.rfind('/') + 1));
  api.call("PjrtBackend", abi::Initialize{});
  return loaded.emplace(&table, api).first->second;
}

abi::Error* Api::invoke(int slot, void* arguments) const {
  void* function = functions_of(table_)[slot];
  if (function == nullptr) {
    fail<Error>("the plugin {} lacks function {} of the PJRT API. Use another.", name_, slot);
  }
  if (slot != abi::DestroyError::kSlot && slot != abi::ErrorMessage::kSlot) {
    return reinterpret_cast<abi::Error* (*)(void*)>(function)(arguments);
  }
  reinterpret_cast<void (*)(void*)>(function)(arguments);
  return nullptr;
}

void Api::discard(abi::Error* error) const {
  if (error != nullptr) call("", abi::DestroyError{.error = error});
}

void Api::check(std::string_view op, abi::Error* error) const {
  if (error == nullptr) return;
  const abi::ErrorMessage message = call(op, abi::ErrorMessage{.error = error});
  Roomy<abi::ErrorCode> code({.error = error, .code = abi::Code::Internal});
  discard(invoke(abi::ErrorCode::kSlot, &code.value));
  const auto number = static_cast<size_t>(code.value.code);
  const std::string text = fmt::format(
      "{}: the plugin {} reports {}: {}", op, name_,
      number < kCodeNames.size() ? std::string(kCodeNames[number]) : std::to_string(number),
      std::string_view(message.text, message.length));
  discard(error);
  if (code.value.code == abi::Code::Exhausted) throw MemoryLimitError(text);
  throw Error(text);
}

void on_ready(const Completion& event, std::function<void()> action) {
  struct Callback {
    const Api* api;
    std::function<void()> action;
  };
  const auto call = [](abi::Error* error, void* user) {
    const std::unique_ptr<Callback> own(static_cast<Callback*>(user));
    if (error != nullptr) own->api->call("", abi::DestroyError{.error = error});
    own->action();
  };
  if (!event) return action();
  const Api* api = event.get_deleter().api;
  api->call("profile", abi::OnEvent{{}, event.get(), call, new Callback{api, std::move(action)}});
}

}  // namespace shardwise::pjrt
