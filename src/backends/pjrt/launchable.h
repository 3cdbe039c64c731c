#pragma once

#include <memory>
#include <mutex>
#include <optional>

#include "backends/pjrt/client.h"
#include "runtime/backend.h"

namespace shardwise::pjrt {

// A Program, and what the plugin has made of it.
struct CompiledProgram {
  std::shared_ptr<const Program> program;
  Loaded loaded;
  std::vector<BadIndex> checks;
  int64_t bytes_exchanged = 0;  // this process's share
};

// A Program, which the plugin compiles when it is first needed. Any thread may call it.
class Launchable final : public Executable {
 public:
  // `memory_bytes` is for the plugin's scheduler.
  Launchable(const Client& client, std::shared_ptr<const Program> program,
             std::optional<int64_t> memory_bytes)
      : client_(client), program_(std::move(program)), memory_bytes_(memory_bytes) {}

  const Program& program() const override { return *program_; }
  std::optional<int64_t> vendor_peak_bytes() const override;

  // Waits for no other process.
  std::shared_ptr<const CompiledProgram> compiled();

  // A GPU's compiler picks kernels by timing them, so two processes may get executables that round
  // differently, or that start their collectives in different orders. Therefore all that hold
  // devices of the Program meet here, and take the executable of the first. If the plugin cannot
  // serialize it, each compiles its own.
  void agree_on_code();
  bool is_agreed() const { return is_agreed_; }

 private:
  std::shared_ptr<const CompiledProgram> complete(Module module, Loaded loaded) const;
  std::string offer();
  void adopt(std::string_view bytes);

  const Client& client_;
  std::shared_ptr<const Program> program_;
  std::optional<int64_t> memory_bytes_;

  mutable std::mutex mutex_;
  std::shared_ptr<const CompiledProgram> compiled_;
  bool is_agreed_ = false;  // used only by the thread whose turn it is to launch
};

}  // namespace shardwise::pjrt
