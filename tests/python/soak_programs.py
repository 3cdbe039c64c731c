"""Checks random sharded programs against NumPy: the values of half, and the gradients of half."""

import argparse
import sys
import time
import traceback

import shardwise as sw
from harness import Draw, check_gradients, check_values
from random_programs import random_program


def check(number):
    draw = Draw("soak", number, dtype=(sw.float32, sw.float64)[number % 2])
    (check_values, check_gradients)[number // 2 % 2](random_program(draw), draw)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="a program's number is its seed")
    flags = parser.parse_args(arguments)

    failed, start = [], time.perf_counter()
    for done, number in enumerate(range(flags.first, flags.first + flags.count), 1):
        try:
            check(number)
        except Exception:
            traceback.print_exc(file=sys.stdout)
            print(f"To repeat it: {parser.prog} 1 --first {number}\n", flush=True)
            failed.append(number)
        if done % 5000 == 0 or done == flags.count:
            rate = done / (time.perf_counter() - start)
            print(f"{done:,} programs, {rate:.0f} a second; failed: {failed or 'none'}", flush=True)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
