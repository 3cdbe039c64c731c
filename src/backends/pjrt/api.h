#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "backends/pjrt/abi.h"
#include "runtime/processes/process.h"

namespace shardwise::pjrt {

using abi::Roomy;

// The functions of one plugin's library, which is never unloaded.
class Api {
 public:
  // FormatError if the file is no plugin, or one of a version that we cannot call.
  static const Api& load(const std::string& path);

  // Returns the struct as the plugin has filled it in. A failure is freed, and thrown with its code
  // and message, after `op`: MemoryLimitError if memory ran out, and otherwise Error.
  template <class Struct>
  Struct call(std::string_view op, const Struct& arguments) const {
    Roomy<Struct> roomy(arguments);
    check(op, invoke(Struct::kSlot, &roomy.value));
    return roomy.value;
  }

  // Frees a handle. Nobody could act on a failure, so that is dropped.
  template <class Destroy>
  struct Deleter {
    const Api* api = nullptr;

    void operator()(decltype(Destroy::handle) handle) const {
      if (devices_lost_in_fork()) return;
      Roomy<Destroy> roomy({.handle = handle});
      api->discard(api->invoke(Destroy::kSlot, &roomy.value));
    }
  };

 private:
  Api(const abi::Table& table, std::string name) : table_(table), name_(std::move(name)) {}

  abi::Error* invoke(int slot, void* arguments) const;
  void check(std::string_view op, abi::Error* error) const;
  void discard(abi::Error* error) const;

  const abi::Table& table_;
  std::string name_;
};

using Buffer = std::unique_ptr<abi::Buffer, Api::Deleter<abi::DestroyBuffer>>;
using Completion = std::unique_ptr<abi::Event, Api::Deleter<abi::DestroyEvent>>;

// Blocks until the event has happened, and throws its failure as Api::call does.
inline void await(std::string_view op, const Completion& event) {
  if (event) event.get_deleter().api->call(op, abi::AwaitEvent{.event = event.get()});
}

// Has some thread call `action` once the event has happened, well or badly.
void on_ready(const Completion& event, std::function<void()> action);

}  // namespace shardwise::pjrt
