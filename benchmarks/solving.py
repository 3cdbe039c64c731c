"""Scores `shardwise solve` on the instances of the ASPLOS/EuroSys 2025 contest."""

import collections
import csv
import gzip
import itertools
import json
import math
import os
import re
import time
from pathlib import Path

from planning import output_of

# By size: the time limits, each with its instances. None stands for all that are there.
RUNS = {"gpt2": {10: None, 60: "KNS"}, "tiny": {3: "B"}}


def instances_folder():
    folder = Path(os.environ.get("SHARDWISE_TEST_DATA", ""), "iopddl")
    return folder if (folder / "best_known.csv").exists() else None


def checked_cost(path, choices):
    """Worked out apart from the solver. Infinite if the choices pass the limit."""
    with gzip.open(path) as file:
        problem = json.load(file)["problem"]
    nodes, edges = problem["nodes"], problem["edges"]
    changes, cost = collections.Counter(), 0
    columns = nodes["intervals"], nodes["costs"], nodes["usages"], choices
    for (begin, end), costs, usages, choice in zip(*columns, strict=True):
        cost += costs[choice]
        changes[begin] += usages[choice]
        changes[max(begin, end)] -= usages[choice]
    for (a, b), table in zip(edges["nodes"], edges["costs"], strict=True):
        cost += table[choices[a] * len(nodes["costs"][b]) + choices[b]]
    peak = max(itertools.accumulate(changes[step] for step in sorted(changes)))
    return cost if peak <= problem.get("usage_limit", math.inf) else math.inf


def contest_scores(folder, size, announce):
    """Yields each run's title, its seconds, and its cost and bound over the contest's best."""
    rows = list(csv.DictReader((folder / "best_known.csv").read_text().splitlines()))
    for seconds, names in RUNS[size].items():
        for row in rows:
            if names and row["instance"] not in names:
                continue
            title, best = f"{row['instance']} in {seconds} s", int(row["contest_best"])
            announce(title)
            path = folder / f"asplos-2025-iopddl-{row['instance']}.json.gz"
            start = time.perf_counter()
            output = output_of("-m", "shardwise", "solve", path, "--seconds", seconds).stdout
            took = time.perf_counter() - start
            summary, choices = output.splitlines()
            bound = float(re.search(r"lower bound (\S+)", summary)[1])
            yield title, took, checked_cost(path, json.loads(choices)) / best, bound / best
