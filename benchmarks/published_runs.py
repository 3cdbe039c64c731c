"""Holds `shardwise plan` against training runs whose settings and speeds have been published."""

import csv
import dataclasses
import json
import os
import statistics
import tempfile
from pathlib import Path

from plan_command import run_once

# The kinds of GPU that have a name. The other is an H100 with more and slower memory.
NAMED = {"A100-40GB": "a100-40gb", "A100-80GB": "a100", "H100": "h100", "H100-80GB": "h100"}
OTHER_MEMORY = "94GiB"
UNTUNED = ("nanotron",)  # its figures are single steps from a sweep of settings


@dataclasses.dataclass(frozen=True)
class Run:
    """A row of runs.csv."""

    row: dict

    def __getitem__(self, column):
        return int(self.row[column])

    @property
    def title(self):
        return f"{self.row['model']}, {self.row['gpus']} x {self.row['gpu'].split('-')[0]}"

    @property
    def is_timed(self):
        return self.row["gpu"] in NAMED and self.row["framework"] not in UNTUNED

    @property
    def published(self):
        """In tokens a second on each GPU."""
        return float(self.row["tokens_per_second_per_gpu"])

    def config(self):
        """That of a transformers model with the same matrices."""
        config = {
            "model_type": "llama" if self["gated_mlp"] else "nemotron",
            "num_hidden_layers": self["layers"],
            "hidden_size": self["hidden"],
            "intermediate_size": self["ffn"],
            "num_attention_heads": self["heads"],
            "num_key_value_heads": self["kv_heads"],
            "head_dim": self["head_dim"],
            "vocab_size": self["vocab"],
            "max_position_embeddings": self["sequence"],
            "tie_word_embeddings": self.row["tied_embeddings"] == "1",
        }
        if self.row["experts"]:
            config["model_type"], config["moe_intermediate_size"] = "qwen3_moe", self["ffn"]
            config["num_experts"], config["num_experts_per_tok"] = self["experts"], self["top_k"]
        return config

    def step_flags(self):
        gpu = self.row["gpu"]
        machine = f"--hardware {NAMED[gpu]}" if gpu in NAMED else f"--memory {OTHER_MEMORY}"
        return f"--batch {self['global_batch']} --sequence {self['sequence']} {machine}"

    def layout_flags(self):
        """Experts take their devices from the shards, of which only ZeRO 3 splits weights."""
        parts = self["dp_replicate"] * self["dp_shard"]
        expert = min(self["ep"], self["dp_shard"])
        data = self["dp_shard"] // expert if self["zero_stage"] == 3 else 1
        sizes = {
            "stage": self["pp"],
            "replica": parts // (data * expert),
            "data": data,
            "expert": expert,
            "context": self["cp"],
            "model": self["tp"],
        }
        mesh = ",".join(f"{axis}={size}" for axis, size in sizes.items() if size > 1)
        count = max(self["global_batch"] // (parts * self["micro_batch"]), 1)
        recompute = self.row["recompute"] if self.row["recompute"] in ("none", "full") else "auto"
        return f"--mesh {mesh} --microbatches {count} --recompute {recompute}"


@dataclasses.dataclass(frozen=True)
class Result:
    run: Run
    fits: bool
    planned: float  # tokens a second on each GPU, in the run's own layout
    searched: float  # and in the one that the search finds, or 0 if that does not fit

    @property
    def ratio(self):
        return self.planned / self.run.published


def read_runs():
    """There are none unless SHARDWISE_TEST_DATA has them."""
    path = Path(os.environ.get("SHARDWISE_TEST_DATA", ""), "published_runs", "runs.csv")
    lines = path.read_text().splitlines() if path.exists() else []
    return [Run(row) for row in csv.DictReader(lines)]


def planned_runs(runs, size, announce):
    if size == "tiny":
        runs = [Run(min(runs, key=lambda run: run["hidden"]).row | {"layers": "1"})]
    answers = {}
    with tempfile.TemporaryDirectory() as folder:

        def answer(run, flags):
            key = json.dumps(run.config()), f"{flags} {run.step_flags()}"
            if key not in answers:
                announce(f"{run.title} {flags}")
                Path(folder, "config.json").write_text(key[0])
                found = run_once(folder, key[1].split())[2]
                answers[key] = found["fits"], found["tokens_per_second"] / run["gpus"]
            return answers[key]

        for run in runs:
            fits, speed = answer(run, f"--devices {run['gpus']}")
            yield Result(run, *answer(run, run.layout_flags()), speed * fits)


def summary_of(results):
    errors = [abs(result.ratio - 1) for result in results if result.run.is_timed]
    ninth = statistics.quantiles(errors, n=10)[-1] if len(errors) > 1 else errors[0]
    return (
        f"{sum(result.fits for result in results)} of {len(results)} fit. The error of "
        f"{len(errors)} times has a median of {statistics.median(errors):.0%} and a ninth decile "
        f"of {ninth:.0%}. The search is at least as fast for "
        f"{sum(result.searched >= result.planned for result in results)}."
    )


def write_chart(path, results):
    from matplotlib.figure import Figure

    figure = Figure((6, 5.5), layout="constrained")
    axes = figure.subplots()
    speeds = [speed for result in results for speed in (result.planned, result.run.published)]
    ends = [min(speeds) / 1.5, max(speeds) * 1.5]
    low, high = ([share * speed for speed in ends] for share in (0.85, 1.15))
    axes.fill_between(ends, low, high, color="#e5e7eb", label="within 15%")
    kinds = {}
    for result in results:
        run = result.run
        kind = "with experts" if run.row["experts"] else f"dense, {run.row['gpu'][:4]}"
        kinds.setdefault(kind if run.is_timed else "not scored", []).append(result)
    styles = {"dense, A100": "o", "dense, H100": "s", "with experts": "^", "not scored": "x"}
    for kind, marker in styles.items():
        own = kinds.get(kind, [])
        published, planned = [r.run.published for r in own], [r.planned for r in own]
        color = "#9ca3af" if kind == "not scored" else None
        axes.scatter(published, planned, s=22, marker=marker, color=color, label=kind)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel="published", ylabel="planned")
    axes.set_title("Tokens a second on each GPU", loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(path)
