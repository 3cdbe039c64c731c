"""Runs contenders in turns, each in processes of its own, so that all meet the same noise."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

# Left alone, the peers lose up to half their time to page faults.
TUNABLES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("mmap_max=0", f"trim_threshold={64 << 30}", "arena_max=1", "hugetlb=1")
)
# Over loopback TCP, as gloo is, and as hosts would be.
MPIRUN = [
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "oob_tcp_if_include", "lo", "--mca", "pml", "ob1"),
    *("--mca", "btl", "tcp,self", "--mca", "btl_tcp_if_include", "lo"),
]
SETTLE_SECONDS = 0.05  # for the threads of the last contender to stop spinning


@dataclass(frozen=True)
class Contender:
    library: str
    variant: str
    title: str
    gib: float  # about what it holds while it trains GPT-2 small
    processes: int = 1
    is_under_mpirun: bool = False
    is_tuned: bool = False
    python: str = sys.executable

    @property
    def key(self):
        return f"{self.library}-{self.variant}"


@dataclass
class Result:
    seconds: list[float] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)  # to the reference, in the same round
    first_seconds: float | None = None
    rss: int = 0
    note: str = ""
    failure: str = ""


class Team:
    """The worker processes of one contender."""

    def __init__(self, contender, workload, size, scratch):
        self.log = Path(scratch, "log")
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": scratch, "JAX_PLATFORMS": "cpu"}
        if contender.is_tuned:
            environment["GLIBC_TUNABLES"] = TUNABLES
            for name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
                environment.pop(name, None)
        command = [contender.python, Path(__file__).with_name("worker.py")]
        command += [contender.library, contender.variant, workload, size]
        self.is_under_mpirun, self.answers_per_worker = contender.is_under_mpirun, 1
        ranks = [str(rank) for rank in range(contender.processes)]
        if self.is_under_mpirun:
            command = [*MPIRUN, "-n", str(contender.processes), *command]
            for rank in ranks[1:]:
                os.mkfifo(Path(scratch, f"turns{rank}"))
            ranks, self.answers_per_worker = ["mpirun"], contender.processes
        with self.log.open("ab") as log:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
            self.workers = [
                subprocess.Popen([*command, rank, scratch], env=environment, bufsize=0, **pipes)
                for rank in ranks
            ]

    def turn(self, result):
        """The seconds of one turn; or None, with the failure in `result`."""
        time.sleep(SETTLE_SECONDS)
        try:
            for worker in self.workers:
                worker.stdin.write(b"\n")
            answers = [
                json.loads(worker.stdout.readline())
                for worker in self.workers
                for _ in range(self.answers_per_worker)
            ]
        except (BrokenPipeError, json.JSONDecodeError):
            last_words = self.log.read_text(errors="replace").strip().splitlines()
            result.failure = last_words[-1] if last_words else "it was killed"
            self.close()
            return None
        result.rss = max(result.rss, sum(answer["rss"] for answer in answers))
        result.note = answers[0]["note"]
        if result.first_seconds is None:
            result.first_seconds = max(answer["first_seconds"] for answer in answers)
        return max(answer["seconds"] for answer in answers)

    def close(self):
        for worker in self.workers:
            worker.terminate() if self.is_under_mpirun else worker.kill()  # it ends its processes
            worker.stdin.close()
            worker.stdout.close()
            worker.wait()


@contextlib.contextmanager
def started(contender, workload, size):
    with tempfile.TemporaryDirectory(
        prefix="shardwise-bench-", ignore_cleanup_errors=True
    ) as folder:
        team = Team(contender, workload, size, folder)
        try:
            yield team
        finally:
            team.close()


def record(results, reference, times):
    """Adds one round, in which each contender took `times[contender]`."""
    for contender, seconds in times.items():
        if seconds is not None:
            results[contender].seconds.append(seconds)
            if times[reference] is not None:
                results[contender].ratios.append(seconds / times[reference])


def groups_that_fit(contenders, gib):
    """The first contender is the reference, and joins every group."""
    reference, *others = contenders
    groups = [[reference]]
    for contender in sorted(others, key=lambda contender: -contender.gib):
        for group in groups:
            if len(group) == 1 or sum(member.gib for member in group) + contender.gib <= gib:
                group.append(contender)
                break
        else:
            groups.append([reference, contender])
    return groups


def run_warm(groups, workload, size, rounds, announce):
    """Times steady work: a first turn, a turn to warm up, and then the rounds."""
    results = {contender: Result() for group in groups for contender in group}
    for group in groups:
        with contextlib.ExitStack() as stack:
            teams = {}
            for contender in group:
                announce(f"starting {contender.title}")
                team = teams[contender] = stack.enter_context(started(contender, workload, size))
                result = results[contender]
                team.turn(result)
                if not result.failure:
                    team.turn(result)
            for number in range(rounds):
                announce(f"round {number + 1} of {rounds}")
                times = {
                    contender: None if results[contender].failure else team.turn(results[contender])
                    for contender, team in teams.items()
                }
                record(results, group[0], times)
    return results


def run_cold(contenders, workload, size, rounds, announce):
    """Times what a process does only once, in new processes for every round."""
    results = {contender: Result() for contender in contenders}
    for number in range(rounds):
        announce(f"round {number + 1} of {rounds}")
        times = {}
        for contender in contenders:
            with started(contender, workload, size) as team:
                times[contender] = team.turn(results[contender])
        record(results, contenders[0], times)
    return results
