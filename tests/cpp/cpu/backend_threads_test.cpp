#include <gmock/gmock.h>

#include <array>
#include <functional>
#include <stdexcept>
#include <thread>

#include "backends/cpu/threads/sync.h"
#include "backends/cpu/threads/teams.h"
#include "backends/cpu/threads/work_stealing.h"
#include "backends/cpu/threads/workers.h"
#include "shardwise/mesh.h"

namespace shardwise::cpu {
namespace {

using testing::Each;
using testing::ElementsAre;

std::vector<Core> nodes_of(const std::vector<int>& sizes) {
  std::vector<Core> cores;
  for (int node = 0; node < sizes.size(); ++node) cores.insert(cores.end(), sizes[node], {node});
  return cores;
}

std::vector<int> teams_by_core(const std::vector<int>& node_sizes, int devices) {
  std::vector<int> teams;
  for (const auto& seat : divide_cores(nodes_of(node_sizes), devices).seats) {
    teams.push_back(seat.team);
  }
  return teams;
}

void expect_sound(const Teams& teams, int cores, int devices) {
  ASSERT_EQ(teams.team_count(), std::min(cores, devices));
  ASSERT_EQ(teams.team_size, std::max(1, cores / devices));
  std::vector<int> threads(teams.team_count());
  for (const auto& seat : teams.seats) {
    if (seat.team < 0) continue;
    ASSERT_EQ(seat.thread, threads[seat.team]++);
  }
  ASSERT_THAT(threads, Each(teams.team_size));
  int position = 0;
  for (int team = 0; team < teams.team_count(); ++team) {
    const Range served = teams.positions[team];
    ASSERT_EQ(served.begin, position);
    ASSERT_LE(served.size(), ceil_div(devices, cores));
    for (; position < served.end; ++position) ASSERT_EQ(teams.team_of[position], team);
  }
  ASSERT_EQ(position, devices);
}

TEST(Teams, EveryDeviceGetsOneWholeTeamOnAnyMachine) {
  for (int cores = 1; cores <= 128; ++cores) {
    for (const auto& nodes : {nodes_of({cores}), nodes_of({cores / 2, cores - cores / 2}),
                              nodes_of({cores / 5, cores / 3, cores - cores / 5 - cores / 3})}) {
      for (int devices : {1, 2, 3, 4, 5, 7, 8, 16, 63, 64, 129, 4096}) {
        ASSERT_NO_FATAL_FAILURE(expect_sound(divide_cores(nodes, devices), cores, devices))
            << cores << " cores, " << devices << " devices";
      }
    }
  }
}

TEST(Teams, TeamsKeepToNumaNodesWhereThatCostsNoThread) {
  EXPECT_THAT(teams_by_core({5, 5}, 4), ElementsAre(0, 0, 1, 1, -1, 2, 2, 3, 3, -1));
  EXPECT_THAT(teams_by_core({2, 2, 2, 2}, 2), ElementsAre(0, 0, 0, 0, 1, 1, 1, 1));
  EXPECT_THAT(teams_by_core({3, 3}, 3), ElementsAre(0, 0, 1, 1, 2, 2));
}

TEST(Topology, SuggestsOneDevicePerCoreThatMayBeUsed) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  EXPECT_GE(device_count(), 1);
  EXPECT_LE(device_count(), CPU_COUNT(&allowed));
  for (const Core& core : machine_cores()) {
    for (int cpu : core.cpus) EXPECT_TRUE(CPU_ISSET(cpu, &allowed));
  }
}

TEST(ThreadPool, ThreadsSeeEachOthersWritesAfterABarrier) {
  constexpr int kThreads = 4;
  ThreadPool pool{std::vector<Core>(kThreads)};
  Barrier barrier;
  int completions = 0;
  std::vector<int> rounds(kThreads);
  pool.run([&](int core) {
    for (int round = 1; round <= 100; ++round) {
      rounds[core] = round;
      barrier.arrive_and_wait(
          kThreads, [&] { ++completions; }, std::mem_fn(&Progress::wait_for));
      EXPECT_EQ(rounds[(core + 1) % kThreads], round);
      barrier.arrive_and_wait(
          kThreads, [] {}, std::mem_fn(&Progress::wait_for));
    }
  });
  EXPECT_EQ(completions, 100);
}

TEST(ThreadPool, AWorkersExceptionReachesTheCallerOnce) {
  ThreadPool pool{std::vector<Core>(3)};
  std::vector<int> calls(3);
  const auto work = [&](int core) {
    if (++calls[core] == 1 && core == 2) throw std::out_of_range("no");
  };
  EXPECT_THROW(pool.run(work), std::out_of_range);
  pool.run(work);
  EXPECT_THAT(calls, Each(2));
}

TEST(WorkStealing, AWaitingThreadRunsPiecesWithItsOwnScratch) {
  Offer offer;
  Progress done;
  std::byte owners{};
  std::byte thiefs{};
  std::thread thief;
  std::atomic<int> stolen = 0;
  offer.run(5, &owners, [&](int /*index*/, const std::byte* scratch) {
    if (scratch == &thiefs) {
      ++stolen;
      return;
    }
    thief = std::thread([&] { steal_until(done, 1, std::array{&offer}, &thiefs); });
    while (offer.has_pieces()) std::this_thread::yield();
  });
  EXPECT_EQ(stolen, 4);
  done.set(1);
  thief.join();
}

TEST(WorkStealing, EachPieceRunsOnceAndItsFailureReachesTheOwner) {
  Offer offer;
  std::atomic<bool> is_over = false;
  std::thread thief([&] {
    while (!is_over) offer.steal(nullptr);
  });
  for (int round = 0; round < 2000; ++round) {
    std::vector<int> runs(1 + round % 7);
    const auto piece = [&](int index, std::byte* /*scratch*/) {
      ++runs[index];
      if (round % 5 == 0 && index == std::ssize(runs) - 1) throw std::runtime_error("a piece");
    };
    if (round % 5 == 0) {
      EXPECT_THROW(offer.run(std::ssize(runs), nullptr, piece), std::runtime_error);
    } else {
      offer.run(std::ssize(runs), nullptr, piece);
    }
    EXPECT_THAT(runs, Each(1));
  }
  is_over = true;
  thief.join();
}

}  // namespace
}  // namespace shardwise::cpu
