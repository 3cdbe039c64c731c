"""`shardwise solve`: the sharding solver, on a file in the public contest format."""

import argparse
import json
import math
import os
import signal
import sys
import time
from pathlib import Path

from shardwise import _core
from shardwise._command_line import INTERRUPTED

INFEASIBLE = 1
MOST_THREADS = 8
SECONDS_TO_FINISH = 0.2  # to free the problem, print the answer and exit
SECONDS_BETWEEN_LINES = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("instance", help="a .json or .json.gz file")
    parser.add_argument(
        "--seconds",
        type=_seconds,
        default=10.0,
        metavar="N",
        help="the limit on the time taken, reading included (default: 10)",
    )


def _seconds(text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive number")
    return seconds


def _age_of_process() -> float:
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return time.process_time()
    started = int(fields[19]) / os.sysconf("SC_CLK_TCK")  # field 22 of proc(5)
    return max(0.0, time.clock_gettime(time.CLOCK_BOOTTIME) - started)


def _summary(cost: float, lower_bound: float) -> str:
    def number(value: float) -> str:
        return f"{value:.0f}" if value < 2**53 else f"{value:.6e}"  # beyond that it is rounded

    gap = "optimal" if lower_bound >= cost else f"gap {1 - lower_bound / cost:.2%}"
    return f"cost {number(cost)}, lower bound {number(lower_bound)} ({gap})"


class _Progress:
    """Keeps the time limit, and says how the search goes."""

    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self.is_interrupted = False
        self._last_call = time.monotonic()
        # Python's own start counts too, but may not use up a short limit.
        self._start = self._last_call - min(_age_of_process(), 5, seconds / 2)
        self._longest_pause = 0.0
        self._last_line = ""
        self._next_line_at = 0.0

    def say(self, text: str) -> None:
        print(f"{time.monotonic() - self._start:6.1f} s  {text}", file=sys.stderr, flush=True)

    def while_reading(self) -> None:
        self._last_call = time.monotonic()
        if self._last_call - self._start > self.seconds:
            raise TimeoutError(f"reading takes more than {self.seconds:g} s. Raise --seconds.")

    def while_solving(self, cost: float, lower_bound: float) -> bool:
        now = time.monotonic()
        self._longest_pause = max(now - self._last_call, 0.9 * self._longest_pause)
        self._last_call = now
        if now >= self._next_line_at and lower_bound > 0:
            line = _summary(cost, lower_bound)
            if line != self._last_line:
                self.say(line)
                self._last_line, self._next_line_at = line, now + SECONDS_BETWEEN_LINES
        reserve = min(SECONDS_TO_FINISH, self.seconds / 4) + 1.5 * self._longest_pause
        return not self.is_interrupted and now - self._start + reserve < self.seconds

    def interrupt(self, *_: object) -> None:
        self.is_interrupted = True


def run(flags: argparse.Namespace) -> int:
    progress = _Progress(flags.seconds)
    problem = _core.read_problem(os.fsencode(flags.instance), progress.while_reading)
    threads = min(len(os.sched_getaffinity(0)), MOST_THREADS)
    old_handler = signal.signal(signal.SIGINT, progress.interrupt)
    try:
        progress.say(f"read {problem.nodes:,} nodes and {problem.edges:,} edges")
        solution = _core.solve_while(problem, threads, progress.while_solving)
    finally:
        signal.signal(signal.SIGINT, old_handler)

    if not solution.is_feasible:
        print(
            f"shardwise solve: the problem is infeasible. The leanest strategies use "
            f"{solution.peak_usage} at their peak, but usage_limit is {problem.usage_limit}.",
            file=sys.stderr,
        )
        return INFEASIBLE
    if solution.lower_bound >= _core.FORBIDDEN_COST:
        progress.say("every answer that fits costs 1e18 or more, which marks what is forbidden")
    elif solution.cost >= _core.FORBIDDEN_COST:
        progress.say("this answer costs 1e18 or more; a longer search may avoid what is forbidden")
    print(_summary(solution.cost, solution.lower_bound))
    print(json.dumps(solution.choices))
    return INTERRUPTED if progress.is_interrupted else 0
