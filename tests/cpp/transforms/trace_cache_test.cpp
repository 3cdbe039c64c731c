#include "transforms/jit/trace_cache.h"

#include <gmock/gmock.h>

#include <atomic>
#include <thread>

#include "shardwise/shardwise.h"

namespace shardwise {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;
using Tensors = std::vector<Tensor>;

// All hashes collide, so that only `equals` tells these apart.
struct Number final : TraceCache::Key {
  explicit Number(int given) : value(given) {}
  uint64_t hash() const override { return 7; }
  bool equals(const Key& other) const override {
    return value == static_cast<const Number&>(other).value;
  }
  int value;
};

// Of a function f(x, n) that returns the tensor x, and for which n is static.
class TraceCaching : public testing::Test {
 protected:
  TraceCache::Entry call(const Tensor& x, int n) {
    return cache.for_call({x}, std::make_shared<Number>(n), [&] {
      ++traces;
      const auto f = [](const Tensors& tensors) { return tensors; };
      return TraceCache::Traced{
          std::make_shared<Trace>(Trace(f, {x}, {}, {}, {"x"}, cache.context())),
          {{"x"}, {"n", 0, n}}};
    });
  }

  static Tensor of_length(int64_t length) { return placeholder({length}, DType::Float32); }

  std::atomic<int> traces = 0;
  std::vector<std::string> warnings;
  TraceCache cache{"f", {}, [this](const std::string& text) { warnings.push_back(text); }};
};

TEST_F(TraceCaching, SelectsByTheTensorsAndTheKey) {
  const TraceCache::Entry first = call(of_length(2), 0);
  EXPECT_NE(call(of_length(3), 0).trace, first.trace);
  EXPECT_NE(call(of_length(2), 1).trace, first.trace);
  EXPECT_NE(call(shard(of_length(2), Mesh({{"x", 2}}), {}), 0).trace, first.trace);
  const TraceCache::Entry again = call(of_length(2), 0);
  EXPECT_EQ(again.trace, first.trace);
  EXPECT_EQ(again.key, first.key);
  EXPECT_EQ(traces, 4);
}

TEST_F(TraceCaching, FreesTheOldestTraceAndItsKey) {
  const std::weak_ptr<const TraceCache::Key> oldest = call(of_length(2), 0).key;
  for (size_t n = 1; n < TraceCache::kMaxTraces; ++n) call(of_length(2), n);
  EXPECT_FALSE(oldest.expired());
  call(of_length(2), -1);
  EXPECT_TRUE(oldest.expired());
  call(of_length(2), 1);
  EXPECT_EQ(traces, TraceCache::kMaxTraces + 1);
}

TEST_F(TraceCaching, SaysOnceWhatKeepsChanging) {
  for (int n = 0; n < TraceCache::kRetracesBeforeWarning; ++n) call(of_length(1), n);
  EXPECT_THAT(warnings, ElementsAre());
  for (int n = 10; n < 20; ++n) call(of_length(n), n);
  EXPECT_THAT(warnings, ElementsAre(AllOf(HasSubstr("`n` keeps changing"), HasSubstr("Ints")),
                                    AllOf(HasSubstr("`x` keeps changing"), HasSubstr("Shapes"))));
}

TEST_F(TraceCaching, HasNoTraceInsideAnotherTransform) {
  jit([&](const Tensors& tensors) {
    EXPECT_EQ(call(tensors[0], 0).trace, nullptr);
    EXPECT_THAT([&] { cache.for_compile(tensors, {}, {}); },
                ThrowsMessage<StateError>(HasSubstr("compile: this is inside jit")));
    return tensors;
  })({ones({2})});
  EXPECT_EQ(traces, 0);
}

TEST_F(TraceCaching, GivesEachThreadTheTraceOfItsKey) {
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (int i = 0; i < 200; ++i) {
        EXPECT_TRUE(call(of_length(2), i % 2).key->equals(Number(i % 2)));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_LE(traces, 2 * threads.size());
}

}  // namespace
}  // namespace shardwise
