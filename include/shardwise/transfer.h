#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "shardwise/tensor.h"

namespace shardwise {

// The end of this process's part in one copy. It keeps no memory alive.
class TransferEvent {
 public:
  struct Impl;
  explicit TransferEvent(std::shared_ptr<Impl> impl) : impl_(std::move(impl)) {}

  bool done() const;

  // Throws the failure of the source, if it had one.
  void wait() const;

  // Not part of the stable interface.
  const std::shared_ptr<Impl>& impl() const { return impl_; }

 private:
  std::shared_ptr<Impl> impl_;
};

// Starts to copy each source into the existing shards of its destination, which has its shape and
// dtype and any layout on any mesh. The copies follow the events in `after`, and all that has read
// the destinations so far. A destination whose memory a clone or a running save still needs gets
// new memory instead.
std::vector<TransferEvent> transfer(const std::vector<Tensor>& sources,
                                    const std::vector<Tensor>& destinations,
                                    const std::vector<TransferEvent>& after = {});

}  // namespace shardwise
