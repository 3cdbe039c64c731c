"""The answer of `shardwise plan`, as text, as JSON and as a page."""

import dataclasses
import json
from collections.abc import Mapping

import shardwise as sw
from shardwise._cli.plan_hardware import Machine
from shardwise._core import format_byte_count
from shardwise._leaves import encodable


@dataclasses.dataclass(frozen=True)
class Answer:
    plan: sw.Plan
    name: str  # of the model or the file
    description: str
    devices: int
    machine: Machine
    memory_limit: int
    way_out: str  # if it does not fit
    tokens: int | None = None  # in a step
    model_flops: float | None = None  # of a step, as MFU counts them
    memory_parts: Mapping[str, int] = dataclasses.field(default_factory=dict)
    instructions: str = ""  # how to run the plan
    comparison: str = ""  # with the other settings that a search has found

    @property
    def fits(self) -> bool:
        return self.plan.peak_bytes <= self.memory_limit

    @property
    def tokens_per_second(self) -> float | None:
        return None if self.tokens is None else self.tokens / self.plan.estimated_seconds

    @property
    def mfu(self) -> float | None:
        if self.model_flops is None or self.machine.peak_flops is None:
            return None
        possible = self.machine.peak_flops * self.devices * self.plan.estimated_seconds
        return self.model_flops / possible

    def rank(self) -> tuple[int, float]:
        """What fits comes first, by its time, and then the rest by how nearly it does."""
        return max(self.plan.peak_bytes, self.memory_limit), self.plan.estimated_seconds


def _figures(answer: Answer) -> list[tuple[str, str, str]]:
    """The name, the value and a note for each figure that the plan itself does not give."""
    figures = []
    if (speed := answer.tokens_per_second) is not None:
        note = f"{speed / answer.devices:,.0f} on each device"
        figures.append(("Tokens a second", f"{speed:,.0f}", note))
    if (mfu := answer.mfu) is not None and (peak := answer.machine.peak_flops) is not None:
        figures.append(("MFU", f"{mfu:.1%}", f"of {peak / 1e12:,.4g} TFLOP/s"))
    traffic = format_byte_count(answer.plan.bytes_exchanged // answer.devices)
    return [*figures, ("Traffic per device", traffic, "received in a step, on average")]


def to_text(answer: Answer) -> str:
    peak, limit = map(format_byte_count, (answer.plan.peak_bytes, answer.memory_limit))
    verdict = "It fits" if answer.fits else "It does not fit"
    parts = [f"{verdict}: {peak} per device, of {limit}.\n{answer.description}"]
    rows = [(name, f"{value} ({note})") for name, value, note in _figures(answer)]
    if answer.memory_parts:
        sizes = (f"{format_byte_count(size)} {use}" for use, size in answer.memory_parts.items())
        rows.append(("Memory at the peak", ", ".join(sizes)))
        rows.append(("", "(weights include their cast and gathered copies)"))
    parts += ["\n".join(f"  {name:<20}{value}" for name, value in rows), str(answer.plan)]
    if answer.comparison:
        parts.append(answer.comparison)
    if not answer.fits:
        parts.append(
            f"The time is that of the leanest schedule, not of the fastest.\n{answer.way_out}"
        )
    return "\n\n".join(parts)


def to_json(answer: Answer) -> str:
    added = {
        "fits": answer.fits,
        "memory_limit": answer.memory_limit,
        "tokens_per_second": answer.tokens_per_second,
        "mfu": answer.mfu,
    }
    return json.dumps(json.loads(answer.plan.to_json()) | added, separators=(",", ":"))


def to_html(answer: Answer) -> str:
    return answer.plan._flat.to_html_with_notes(
        encodable(f"{answer.name} on {answer.devices:,} x {answer.machine.name}"),
        encodable(answer.description),
        answer.memory_limit,
        _figures(answer),
        list(answer.memory_parts.items()),
    )
