"""Runs each parser's fuzzer from sound inputs. What it learns stays in the build folder."""

import argparse
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from seeds import SEEDS


def fuzz(name, folder, seconds):
    """Whether it found nothing."""
    corpus, log = folder / f"{name}_corpus", folder / f"{name}.log"
    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=4096", "-max_len=16384"]
    command = [folder / f"{name}_fuzzer", corpus, f"-artifact_prefix={folder}/{name}-", *limits]
    command.append("-entropic_scale_per_exec_time=1")  # quick inputs get more turns
    with log.open("w") as output:
        is_clean = subprocess.run(command, stdout=output, stderr=output).returncode == 0
    said = log.read_text(errors="replace")
    if is_clean:
        runs, edges = re.search(r"#(\d+)\s+DONE\s+cov: (\d+)", said).groups()
        print(f"{name}: {int(runs):,} inputs reached {int(edges):,} edges", flush=True)
    else:
        print(f"{name}: FAILED; the report and the input's file are in {log}", flush=True)
    return is_clean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="of the built fuzzers")
    parser.add_argument("--seconds", type=int, default=600, help="for each")
    parser.add_argument("--only", nargs="+", choices=SEEDS, default=list(SEEDS))
    flags = parser.parse_args()

    for name in flags.only:
        corpus = flags.folder / f"{name}_corpus"
        corpus.mkdir(exist_ok=True)
        for number, seed in enumerate(SEEDS[name]()):
            (corpus / f"seed-{number}").write_bytes(seed)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        outcomes = list(pool.map(lambda name: fuzz(name, flags.folder, flags.seconds), flags.only))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
