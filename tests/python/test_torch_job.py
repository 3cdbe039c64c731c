"""The PyTorch device under mpirun."""

import copy

import pytest

import shardwise as sw
from jobs import run_job
from torch_probes import swt, torch


def new_model():
    nn = torch.nn
    return nn.Sequential(
        nn.Embedding(11, 12), nn.LayerNorm(12), nn.Linear(12, 30), nn.GELU(), nn.Linear(30, 11)
    )


def tokens_of(process, step):
    generator = torch.Generator().manual_seed(10 * step + process)
    return torch.randint(11, (3 + process, 5), generator=generator)


def train(model, batches):
    optimizer, losses = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-5), []
    for tokens in batches:
        loss = torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        swt.sync()
        if sw.process_index() == 0:
            losses.append(loss.item())
    return losses


def train_beside_the_cpu():
    torch.manual_seed(0)
    reference, steps, processes = new_model(), range(4), range(sw.process_count())
    initial = copy.deepcopy(reference)
    expected = train(reference, (torch.cat([tokens_of(p, i) for p in processes]) for i in steps))

    mesh = sw.Mesh({"data": sw.process_count(), "model": 2})
    patterns = {"2.weight": ("model", None), "4.weight": (None, "model")}
    fitted = {"memory_limit": "1MiB", "microbatches": 2}
    for layout, options in ("fsdp", {}), (patterns, {}), ("axes", fitted):
        model = copy.deepcopy(initial).to("mesh")
        swt.shard_module(model, mesh, layout, **options)
        loader = (tokens_of(sw.process_index(), i) for i in steps)
        losses = train(model, sw.prefetch(loader, mesh, ("data", None), local=True))
        assert losses == pytest.approx(expected, rel=1e-4)
        for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
            torch.testing.assert_close(ours.cpu(), theirs, rtol=1e-3, atol=1e-4)
    print("trained", flush=True)
    sw.barrier()

    torch.manual_seed(sw.process_index())
    swt.shard_module(model := new_model().to("mesh"), mesh, "fsdp")
    train(model, [tokens_of(0, 0).to("mesh")])


def test_training_matches_the_cpu_and_unseeded_weights_are_refused():
    output = run_job(train_beside_the_cpu, processes=2, fails=True)
    assert output.count("trained") == 2, output
    assert "PeerError" in output and "so seed the weights" in output, output
