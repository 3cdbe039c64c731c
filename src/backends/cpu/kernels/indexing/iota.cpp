#include <numeric>

#include "backends/cpu/kernels/kernels.h"

namespace shardwise::cpu {
namespace {

class IotaKernel final : public Kernel {
 public:
  explicit IotaKernel(const Binding& binding)
      : range_(binding.results[0].box[0]), threads_(binding.threads) {}

  void run(const Call& call) const override {
    const Range share = fair_share(range_, call.thread, threads_);
    int64_t* out = call.result<int64_t>(0) + (share.begin - range_.begin);
    std::iota(out, out + share.size(), share.begin);
  }

 private:
  Range range_;
  int threads_;
};

}  // namespace

KernelPtr bind_iota(const Binding& binding) { return std::make_unique<IotaKernel>(binding); }

}  // namespace shardwise::cpu
