#include "base/error.h"
#include "shardwise/transforms.h"

namespace shardwise {
namespace {

constexpr const char* kWayOut = R"(Give a whole number from 1, or "auto".)";

}  // namespace

Microbatches::Microbatches(int64_t count) : count_(count) {
  if (count < 1) fail<ShapeError>("microbatches: {} is no count. {}", count, kWayOut);
}

Microbatches::Microbatches(std::string_view text) {
  if (text != "auto") fail<ShapeError>("microbatches: \"{}\" is no count. {}", text, kWayOut);
}

}  // namespace shardwise
