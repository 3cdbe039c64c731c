"""Joins the job that a launcher started, and ends it when this process fails."""

import contextlib
import os
import sys
from types import TracebackType

from shardwise import _core


def join_job() -> None:
    """Waits for the other processes to start. With no launcher it does nothing."""
    if _core.process_count() == 1:
        return
    member, report = os.getpid(), sys.excepthook

    # A normal exit would first wait for this process's threads, and for its peers.
    def report_and_end(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        report(kind, error, traceback)
        if os.getpid() != member:
            return
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):  # none, or closed
                stream.flush()
        _core.end_job()

    sys.excepthook = report_and_end
    _core.barrier()
    os.environ[_core.JOB_MEMBER_VARIABLE] = str(member)  # for children that get a copy of it
