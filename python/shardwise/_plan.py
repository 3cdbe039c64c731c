"""What a compiled program will cost."""

from functools import cached_property
from typing import Any

from shardwise import _core
from shardwise._errors import StateError

_FLAT: Any = object()


class Plan:
    """The memory, work, traffic and time of a Program, known before anything is allocated.

    `print(plan)` gives a summary, and a notebook shows the page of `to_html`.
    """

    input_shardings: Any
    """The layout in which each tensor is taken, as a tree shaped like the arguments."""

    output_shardings: Any
    """The layout of each result, as a tree shaped like the result."""

    def __init__(
        self,
        flat: _core.Plan,
        input_shardings: Any = _FLAT,
        output_shardings: Any = _FLAT,
        staged: _core.Staged | None = None,
    ) -> None:
        self._flat = flat
        self._staged = staged
        self.input_shardings = (
            flat.input_shardings() if input_shardings is _FLAT else input_shardings
        )
        self.output_shardings = (
            flat.output_shardings() if output_shardings is _FLAT else output_shardings
        )

    @property
    def peak_bytes(self) -> int:
        """The most that one device holds in inputs, results and temporaries. Donors count once."""
        return self._flat.peak_bytes()

    @property
    def flops(self) -> float:
        """The arithmetic that all devices do together. Loops count every trip."""
        return self._flat.flops()

    @property
    def recomputed_flops(self) -> float:
        """The part of `flops` that the compiler has added to meet `memory_limit`."""
        return self._flat.recomputed_flops()

    @property
    def microbatches(self) -> int:
        """In how many parts each device works through its rows of the batch."""
        return self._flat.microbatches()

    @property
    def schedule(self) -> str | None:
        """The name of a pipeline's schedule, if it has microbatches."""
        return self._flat.schedule() or None

    @property
    def stage_peak_bytes(self) -> list[int]:
        """`peak_bytes` for each stage of a pipeline. Any other mesh is one stage."""
        return self._flat.stage_peak_bytes()

    @property
    def idle_share(self) -> float:
        """The share of the devices' time that is spent waiting for another stage."""
        return self._flat.idle_share()

    @property
    def bytes_exchanged(self) -> int:
        """What all devices together receive from other devices. Loops count every trip."""
        return self._flat.bytes_exchanged()

    @property
    def estimated_seconds(self) -> float:
        """The time of one run. For the CPU, the first use in a process measures the machine."""
        return self._flat.estimated_seconds()

    @cached_property
    def collectives(self) -> list[_core.Collective]:
        """The exchanges between devices, in the order in which they start."""
        return self._flat.collectives()

    def to_json(self) -> str:
        """The whole plan, in the format "shardwise.plan", version 1."""
        return self._flat.to_json()

    def to_html(self) -> str:
        """One self-contained page: memory over time, layouts and collectives."""
        return self._flat.to_html()

    def _vendor_peak_bytes(self) -> int:
        """`Program.vendor_peak_bytes`, also for a program that its memory_limit has refused."""
        if self._staged is None:
            raise StateError("vendor_peak_bytes: this plan has no Program. Use jit(f).compile.")
        return _core.vendor_peak_bytes(self._staged)

    def _repr_html_(self) -> str:
        return self.to_html()

    def __str__(self) -> str:
        return self._flat.to_string()

    def __repr__(self) -> str:
        return (
            f"Plan(peak_bytes={self.peak_bytes}, flops={self.flops:.4g}, "
            f"bytes_exchanged={self.bytes_exchanged}, {len(self.collectives)} collectives)"
        )
