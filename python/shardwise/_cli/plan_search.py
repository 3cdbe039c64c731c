"""The search of `shardwise plan --devices`. Estimates rank settings, and the best are planned."""

import dataclasses
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from shardwise._cli.plan_report import Answer
from shardwise._command_line import InputError
from shardwise._core import format_byte_count
from shardwise.torch._models.estimates import Estimate, Estimator, Setting, Sizes
from shardwise.torch._models.mesh_choice import possible_sizes
from shardwise.torch._models.probes import Group

SHOWN = 5
LAYER_BUDGET = 160  # finalists are planned until they have this many layers together
MOST_FINALISTS = 4
MARGIN = 1.1  # an estimate that is this much slower than the best is taken at its word
SURPRISE = 1.2  # a plan that is this much slower than the next estimate earns another finalist

REASONS = {  # by the fields of Seconds
    "small_pieces": "its pieces of work are smaller",
    "layer_exchanges": "it exchanges more inside layers",
    "weight_exchanges": "it waits longer for weights and gradients",
    "recomputation": "it recomputes more",
    "idle": "its stages idle more",
}


class Contender(NamedTuple):
    estimate: Estimate
    answer: Answer | None = None  # if it has been planned in full


def search(devices: int, estimator: Estimator, plan: Callable[[Setting], Answer]) -> Answer:
    """The best answer, with the table of the best few settings."""
    meshes = list(possible_sizes(devices, estimator))
    settings = [setting for sizes in meshes for setting in estimator.settings(sizes)]
    _report(f"Estimating {len(settings):,} settings on {len(meshes):,} meshes.")
    best_of_meshes = _first_of_each_mesh(estimator.ranked(settings, _report_probe))
    contenders = [Contender(e) for e in itertools.islice(best_of_meshes, SHOWN)]

    if not contenders:
        raise InputError(
            f"the model cannot be split over {devices} devices with so few rows. Give a larger "
            "--batch, or fewer devices."
        )

    finalists = min(max(LAYER_BUDGET // estimator.prober.layers, 1), MOST_FINALISTS)
    answers: list[Answer] = []
    for place, (estimate, _) in enumerate(contenders):
        is_close = estimate.seconds <= MARGIN * contenders[0].estimate.seconds
        has_fitted = any(answer.fits for answer in answers)
        is_surprise = place == finalists and all(
            answer.plan.estimated_seconds > SURPRISE * estimate.seconds for answer in answers
        )
        is_worth_it = (is_surprise or (place < finalists and is_close)) and not estimate.excess
        if answers and not is_worth_it and (has_fitted or estimate.excess):
            break
        _report(f"Planning {_in_words(estimate.setting)}.")
        answers.append(plan(estimate.setting))
        contenders[place] = Contender(estimate, answers[-1])

    planned = sorted(contenders[: len(answers)], key=lambda c: c.answer.rank() if c.answer else ())
    table = _table([*planned, *contenders[len(answers) :]], len(settings))
    return dataclasses.replace(min(answers, key=Answer.rank), comparison=table)


def _first_of_each_mesh(estimates: Iterator[Estimate]) -> Iterator[Estimate]:
    """Meshes that only trade `replica` for `data` differ little, and two of them are enough."""
    seen: list[Sizes] = []
    for estimate in estimates:
        sizes = estimate.setting.sizes
        alike = [s for s in seen if s._replace(replica=sizes.replica, data=sizes.data) == sizes]
        if sizes not in alike and len(alike) < 2:
            seen.append(sizes)
            yield estimate


def _report(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _report_probe(group: Group) -> None:
    sizes = Sizes(expert=group.expert, context=group.context, model=group.model)
    where = _mesh_flag(sizes) if math.prod(sizes) > 1 else "one device"
    _report(f"  timing a layer on {where}, with {group.rows} row{'s' * (group.rows > 1)}")


def _mesh_flag(sizes: Sizes) -> str:
    return ",".join(f"{axis}={size}" for axis, size in sizes.axes().items())


def _in_words(setting: Setting) -> str:
    parts = f" in {setting.microbatches} microbatches" * (setting.microbatches > 1)
    return f"{_mesh_flag(setting.sizes)}{parts}{f', {setting.schedule}' * bool(setting.schedule)}"


def _table(contenders: list[Contender], settings: int) -> str:
    """The winner comes first. Estimates are scaled so that its own equals its plan."""
    guess, best = contenders[0]
    assert best is not None
    scale = best.plan.estimated_seconds / guess.seconds
    rows = [("mesh", "microbatches", "schedule", "seconds", "")]
    for contender in contenders:
        (_, seconds, (sizes, count, schedule), _), answer = contender
        time = f"{answer.plan.estimated_seconds:.4g}" if answer else f"~{scale * seconds:.4g}"
        reason = _why_it_lost(contender, contenders[0]) if len(rows) > 1 else "chosen"
        rows.append((_mesh_flag(sizes), str(count), schedule or "", time, reason))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    note = " A time with ~ is an estimate, and the others are planned in full."
    title = f"The best of {settings:,} settings.{note * any(c.answer is None for c in contenders)}"
    return "\n  ".join([title, *lines])


def _why_it_lost(loser: Contender, winner: Contender) -> str:
    """Plans are compared with plans, and estimates with estimates."""
    assert winner.answer is not None
    if loser.answer is not None and not loser.answer.fits:
        excess = loser.answer.plan.peak_bytes - loser.answer.memory_limit
        return f"it needs {format_byte_count(excess)} too much"
    if loser.answer is None and loser.estimate.excess:
        return f"it needs about {format_byte_count(int(loser.estimate.excess))} too much"
    ratio = loser.estimate.seconds / winner.estimate.seconds
    if loser.answer is not None:
        ratio = loser.answer.plan.estimated_seconds / winner.answer.plan.estimated_seconds
    own, best = loser.estimate.parts._asdict(), winner.estimate.parts._asdict()
    loss, reason = max((own[part] - best[part], words) for part, words in REASONS.items())
    if ratio < 1.0005:
        return "about as fast" if ratio > 0.99 else "it was not planned in full"
    return f"{ratio - 1:.1%} slower{f': {reason}' * (loss > 0)}"
