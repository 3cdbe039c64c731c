#pragma once

#include <memory>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardwise {

class Plan;

// Messages name the op, then the shapes, then the way out.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// A wrong shape, axis or argument value, raised at the call that is wrong.
class ShapeError : public Error {
 public:
  using Error::Error;
};

// An op was given a dtype that it is not defined for.
class DTypeError : public Error {
 public:
  using Error::Error;
};

// An index outside its dimension. For an index held in a tensor, raised when a result is read.
class IndexError : public Error {
 public:
  using Error::Error;
};

// A bad mesh or spec, or a conflict between two.
class ShardingError : public Error {
 public:
  using Error::Error;
};

// A tensor, or the process, is in no state to do what was asked.
class StateError : public Error {
 public:
  using Error::Error;
};

// Something does not fit in memory. Raised before anything runs.
class MemoryLimitError : public Error {
 public:
  explicit MemoryLimitError(const std::string& message, std::shared_ptr<const Plan> plan = nullptr)
      : Error(message), plan_(std::move(plan)) {}

  // The leanest plan that was found. Null if what does not fit is no program, such as an upload.
  const std::shared_ptr<const Plan>& plan() const { return plan_; }

 private:
  std::shared_ptr<const Plan> plan_;
};

// A damaged or unsupported file.
class FormatError : public Error {
 public:
  using Error::Error;
};

// Another process is stuck, or runs another program.
class PeerError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardwise
