"""A bare MPI_Allreduce of Open MPI, on the transport and cores that Shardwise's processes have."""

import atexit
import ctypes
import ctypes.util
import os

import numpy as np

from job import DEVICES, Job, calls_per_turn


def prepare(workload, variant, size, rank, scratch):
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank * len(cores) // DEVICES]])
    mpi = ctypes.CDLL(ctypes.util.find_library("mpi"), ctypes.RTLD_GLOBAL)
    world, float32, add = (
        ctypes.byref(ctypes.c_char.in_dll(mpi, f"ompi_mpi_{name}"))
        for name in ("comm_world", "float", "op_sum")
    )
    mpi.MPI_Init(None, None)
    atexit.register(mpi.MPI_Finalize)

    term = np.ones(size.matrix**2, np.float32)
    total = np.zeros_like(term)
    buffers = [array.ctypes.data_as(ctypes.c_void_p) for array in (term, total)]
    return Job(
        lambda: mpi.MPI_Allreduce(*buffers, term.size, float32, add, world),
        calls=calls_per_turn(workload),
        before=lambda: mpi.MPI_Barrier(world),
    )
