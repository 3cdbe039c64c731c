#include "mesh/relay.h"

#include <gtest/gtest.h>

#include "mesh/slabs.h"

// The jobs in tests/python check the values that arrive. These check what crosses.
namespace shardwise {
namespace {

constexpr int kHosts = 3;
constexpr int kDevicesPerHost = 4;
constexpr int64_t kLength = 120'000;

// Device d is on host d % kHosts.
Mesh by_host(std::vector<Mesh::Axis> axes) {
  std::vector<int> devices;
  for (int host = 0; host < kHosts; ++host) {
    for (int i = 0; i < kDevicesPerHost; ++i) devices.push_back(host + kHosts * i);
  }
  return Mesh(std::move(axes), devices);
}

Layout vector_on(const Mesh& mesh, std::vector<int> axes, int64_t length = kLength) {
  return {mesh, {Cuts::even(mesh, std::move(axes), length)}};
}

int64_t elements_sent(const Relay::Stage& stage) {
  int64_t total = 0;
  for (const Relay::Outbox& outbox : stage.outboxes) {
    total += element_count(outbox.box) * std::ssize(outbox.parts);
  }
  return total;
}

TEST(Relay, AnAllReduceSendsEachHostsShareOnce) {
  const Mesh mesh = by_host({{"x", kHosts * kDevicesPerHost}});
  const Exchange exchange{vector_on(mesh, {}), vector_on(mesh, {}), 1};
  int64_t received = 0;
  for (int host = 0; host < kHosts; ++host) {
    const Relay relay = relay_of(exchange, host, kHosts);
    EXPECT_EQ(elements_sent(relay.first), kLength / kHosts * (kHosts - 1));
    EXPECT_EQ(elements_sent(relay.second), kLength / kHosts * (kHosts - 1));
    for (const Relay::Device& device : relay.devices) received += device.elements_received;
  }
  EXPECT_EQ(received, exchange.elements_received());
}

TEST(Relay, ASmallSumCrossesOncePerHost) {
  const Mesh mesh = by_host({{"x", kHosts * kDevicesPerHost}});
  const Relay relay = relay_of({vector_on(mesh, {}, 5), vector_on(mesh, {}, 5), 1}, 1, kHosts);
  EXPECT_EQ(elements_sent(relay.first), 5 * (kHosts - 1));
  ASSERT_EQ(relay.first.inboxes.size(), 1);
  EXPECT_EQ(relay.first.inboxes[0].parts[1].sources, (std::vector{4, 5, 6, 7}));
  EXPECT_TRUE(relay.second.empty());
}

TEST(Relay, AGatherSendsAShardOnceToEachHost) {
  const Mesh mesh = by_host({{"x", kHosts * kDevicesPerHost}});
  const Relay relay = relay_of({vector_on(mesh, {0}), vector_on(mesh, {})}, 2, kHosts);
  EXPECT_EQ(elements_sent(relay.first), kLength / kHosts * (kHosts - 1));
}

TEST(Relay, TheLastAxisStaysInsideAHost) {
  const Mesh mesh = by_host({{"x", kHosts}, {"y", kDevicesPerHost}});
  for (const Exchange& exchange : {Exchange{vector_on(mesh, {1}), vector_on(mesh, {})},
                                   Exchange{vector_on(mesh, {}), vector_on(mesh, {}), 2}}) {
    const Relay relay = relay_of(exchange, 1, kHosts);
    EXPECT_TRUE(relay.first.empty() && relay.second.empty());
  }
}

// The hosts of the two rows are 0 0 0 0 1 1 and 1 1 2 2 2 2.
TEST(Relay, ReplicasGroupTheirTermsAlike) {
  const Mesh mesh = by_host({{"x", 2}, {"y", 6}});
  const Relay relay = relay_of({vector_on(mesh, {}, 5), vector_on(mesh, {}, 5), 2}, 0, kHosts);
  ASSERT_EQ(relay.first.inboxes.size(), 1);
  ASSERT_EQ(relay.first.inboxes[0].parts.size(), 3);
  EXPECT_EQ(relay.first.inboxes[0].parts[1].sources, (std::vector{2, 3}));
}

TEST(Slabs, FollowEachOtherInRowMajorOrder) {
  const Box box = {{1, 4}, {2, 6}};
  EXPECT_EQ(slabs_of(box, 8), (std::vector<Box>{{{1, 3}, {2, 6}}, {{3, 4}, {2, 6}}}));
  EXPECT_EQ(slabs_of(box, 3).size(), 6);
  EXPECT_EQ(slabs_of(box, 3)[1], (Box{{1, 2}, {5, 6}}));
  EXPECT_TRUE(slabs_of({{2, 2}}, 3).empty());
}

}  // namespace
}  // namespace shardwise
