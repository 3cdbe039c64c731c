"""A process ends cleanly when memory runs out, on Ctrl-C, and with work in flight."""

import signal
import subprocess
import sys
import textwrap
import time

import pytest

START = """
import numpy as np
import shardwise as sw

mesh = sw.Mesh({"x": 2})
x = sw.shard(np.eye(512, dtype=np.float32), mesh, ("x", None))
sw.sync(x @ x)  # the workers have started
endless = sw.jit(lambda x: sw.scan(lambda x, _: (x @ x, None), x, None, 10**12)[0])
"""


@pytest.fixture
def start():
    """Starts a script, and kills it after the test if it has not ended."""
    processes = []

    def run(code):
        command = [sys.executable, "-u", "-c", START + textwrap.dedent(code)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, text=True, **pipes))
        return processes[-1]

    yield run
    for process in processes:
        process.kill()
        process.communicate()


def ending_of(process):
    printed, errors = process.communicate(timeout=60)
    return process.returncode, printed, errors


@pytest.mark.parametrize(
    "more",
    [
        "x + sw.ones((32, 1, 1))",
        "sw.jit(lambda x: x + sw.ones((32, 1, 1)))(x)",
        "sw.shard(np.broadcast_to(np.float32(1), (32, 512, 512)), mesh, ('x', None, None))",
    ],
    ids=["lazy", "jitted", "uploaded"],
)
def test_running_out_of_memory_raises_and_the_process_goes_on(start, more):
    process = start(f"""
        import resource
        mapped = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (mapped + (256 << 20),) * 2)
        held = []
        try:
            for _ in range(100):
                held.append({more})
                sw.sync(held[-1])
        except sw.MemoryLimitError:
            assert held
            held.clear()
            print(sw.sum(x @ x).item())
    """)
    assert ending_of(process) == (0, "512.0\n", "")


@pytest.mark.parametrize(
    "wait",
    ["y.numpy()", "sw.sync()", "while True: y = endless(y)"],
    ids=["reading", "syncing", "with a full queue"],
)
def test_ctrl_c_ends_the_process_as_it_ends_any_script(start, wait):
    process = start(f"""
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        y = endless(x)
        print("launched")
        {wait}
    """)
    assert process.stdout.readline() == "launched\n"
    time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    status, _, errors = ending_of(process)
    assert (status, errors.splitlines()[-1]) == (-signal.SIGINT, "KeyboardInterrupt")


@pytest.mark.parametrize("last_line, status", [("", 0), ("raise SystemExit(3)", 3)])
def test_exit_with_work_in_flight_keeps_its_status_and_says_nothing(start, last_line, status):
    process = start(f"""
        import itertools
        batches = sw.prefetch(itertools.repeat(np.ones((64, 64))), mesh, ("x", None))
        served = sw.shard(np.zeros((512, 512), np.float32), sw.Mesh({{"y": 3}}), (None, "y"))
        sw.sync(next(batches), served)
        queued = [endless(x) for _ in range(4)]
        events = sw.transfer(queued[:1], [served])
        {last_line}
    """)
    assert ending_of(process) == (status, "", "")
