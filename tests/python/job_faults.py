"""Jobs in which the last process goes wrong. None of them may get to print "finished"."""

import contextlib
import os
import signal
import sys
import threading
import time

import numpy as np

import shardwise as sw


def go_wrong(how):
    mesh = sw.Mesh({"x": sw.process_count()})
    is_bad = sw.process_index() == sw.process_count() - 1
    array = np.full((6, 4), float(is_bad and how.startswith("unseeded")), np.float32)
    if how == "unseeded loader":
        x = next(sw.prefetch([array], mesh, ("x", None)))
    else:
        x = sw.shard(array, mesh, ("x", None))
        sw.sync(x)
    x, other = x + 1, x + 2
    sw.sync(x, other)

    if how == "freezes":
        freeze_in_mid_run(x, is_bad)
    elif is_bad and how == "stalls":
        time.sleep(600)
    elif is_bad and how in ("diverges", "is caught"):
        x = sw.exp(x)
    elif is_bad and how == "takes another tensor":
        x = other
    elif is_bad and how == "leaves":
        sys.exit(0)
    elif is_bad and how == "raises":
        threading.Thread(target=time.sleep, args=(600,)).start()  # a normal exit would wait for it
        raise KeyError("a bug in the script")
    elif is_bad:
        os.kill(os.getpid(), {"dies": signal.SIGKILL, "is interrupted": signal.SIGINT}[how])
        time.sleep(600)

    with contextlib.suppress(*[sw.PeerError] * (how == "is caught")):
        print("finished", sw.sum(x).item())


def freeze_in_mid_run(x, is_bad):
    """All have agreed on a long loop when one stops answering, as behind a cut link."""

    def body(x, _):
        return x - sw.mean(x, axis=0), ()

    x, _ = sw.scan(body, x, None, length=10**9)
    sw.sync(x, wait=False)
    if is_bad:
        os.kill(os.getpid(), signal.SIGSTOP)
    sw.sync(x)
