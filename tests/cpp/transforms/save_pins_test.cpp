#include "execution/save_pins.h"

#include <gtest/gtest.h>
#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <thread>

#include "lazy/handle.h"
#include "shardwise/shardwise.h"

namespace shardwise {
namespace {

// While it lives, the process can map only this much more.
class Headroom {
 public:
  explicit Headroom(int64_t bytes) {
    int64_t pages = 0;
    std::ifstream("/proc/self/statm") >> pages;
    getrlimit(RLIMIT_AS, &old_);
    const rlimit tight{static_cast<rlim_t>(pages * sysconf(_SC_PAGESIZE) + bytes), old_.rlim_max};
    setrlimit(RLIMIT_AS, &tight);
  }
  ~Headroom() { setrlimit(RLIMIT_AS, &old_); }
  Headroom(const Headroom&) = delete;
  Headroom& operator=(const Headroom&) = delete;

 private:
  rlimit old_{};
};

TEST(SavePins, ALaunchWithNoRoomToCopyItsDonorWaitsForTheSave) {
  const auto step =
      jit([](const std::vector<Tensor>& x) { return std::vector{x[0] + 1}; }, {.donate = {0}});
  Tensor w = shard(zeros({40 << 20}, DType::Float32), Mesh({{"x", 1}}), {});
  w = step({w}).front();
  sync({w});
  lazy::ResidentPtr held = lazy::contents_of(lazy::value_of(w)).resident;
  std::optional<execution::SavePin> hold(std::in_place, *held);
  [[maybe_unused]] const auto save = std::async(std::launch::async, [&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    held = nullptr;
    hold.reset();
  });

  const Headroom headroom(w.nbytes() / 4);
  w = step({w}).front();
  EXPECT_FALSE(execution::has_save_pins());
  EXPECT_EQ(max(w).item().as<float>(), 2);
}

}  // namespace
}  // namespace shardwise
