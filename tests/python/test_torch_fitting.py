"""`shard_module`'s memory limit and microbatches, which hold for a plain training loop."""

import copy
import pickle

import pytest

import shardwise as sw
from hugging_face import assert_same_weights, hf, llama, token_rows, trained
from torch_probes import close, swt, torch

nn = torch.nn
MESH = sw.Mesh({"data": 2})


def mlp(layers=6, width=32):
    torch.manual_seed(0)
    blocks = [(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))] * layers
    return nn.Sequential(*[copy.deepcopy(m) for block in blocks for m in block])


def rows(count=16):
    return torch.randn(count, 64, 32, generator=torch.Generator().manual_seed(1))


# Where a loop reads its loss.
def at_the_end(loss, optimizer):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def before_the_update(loss, optimizer):
    loss.backward()
    value = loss.item()
    optimizer.step()
    optimizer.zero_grad()
    return value


def before_backward(loss, optimizer):
    value = loss.item()
    at_the_end(loss, optimizer)
    swt.sync()
    return value


def train(model, finish=at_the_end, forward=None):
    """The losses of three steps, and the most that the last one held on all devices."""
    others, device = sw.metrics()["live_bytes"], next(model.parameters()).device
    optimizer, losses = torch.optim.AdamW(model.parameters(), 0.01), []
    for _ in range(3):
        swt.sync(wait=True)
        sw.reset_metrics()
        losses.append(finish((forward or model)(rows().to(device)).square().mean(), optimizer))
    swt.sync(wait=True)
    return torch.tensor(losses), sw.metrics()["peak_bytes"] - others


@pytest.mark.parametrize("finish", [at_the_end, before_the_update, before_backward])
def test_a_loop_stays_within_its_limit_wherever_it_reads_the_loss(finish):
    expected, _ = train(mlp())
    limit = train(swt.shard_module(mlp(), MESH))[1] // 2 // 3
    for options in ({"microbatches": "auto"}, {"microbatches": 8}, {}):
        share = 1 if options else 2
        model = swt.shard_module(mlp(), MESH, memory_limit=int(share * limit), **options)
        losses, peak = train(model, finish)
        close(losses, expected)
        assert peak <= 2 * share * limit


def test_a_copy_ends_its_steps_as_the_original_does():
    def launches(model):
        swt.sync(wait=True)
        sw.reset_metrics()
        loss = model(rows().to("mesh")).square().mean()
        loss.backward()
        loss.item()
        swt.sync(wait=True)
        return sw.metrics()["executions"]

    model = swt.shard_module(mlp(1), MESH, microbatches=2)
    twin = copy.deepcopy(model)
    unpickled = swt.shard_module(pickle.loads(pickle.dumps(model)), MESH, microbatches=2)
    assert launches(twin) == launches(unpickled) == launches(model)


def test_microbatches_hold_under_torch_compile():
    whole = train(swt.shard_module(mlp(), MESH))
    model = swt.shard_module(mlp(), MESH, microbatches=8)
    losses, peak = train(model, forward=torch.compile(model))
    close(losses, whole[0])
    assert peak < whole[1] / 2


def test_the_count_is_capped_at_the_rows_and_batches_may_differ():
    def gradient(model):
        device = next(model.parameters()).device
        for count in (7, 3, 1):
            model(rows(count).to(device)).square().sum().backward()
        return model[0].weight.grad

    close(gradient(swt.shard_module(mlp(1), MESH, microbatches=3)), gradient(mlp(1)), 1e-3)


def test_a_padded_batch_with_dropout_gives_the_answer_of_one_part():
    tokens = token_rows(5, 7)
    mask = (torch.arange(7) < torch.arange(3, 8)[:, None]).long()

    def results(**options):
        model = swt.shard_module(llama(attention_dropout=0.2).train(), MESH, **options)
        torch.manual_seed(1)
        output = model(tokens, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
        output.loss.backward()
        return output.loss, output.logits, model.model.embed_tokens.weight.grad

    for actual, expected in zip(results(microbatches=3), results(), strict=True):
        close(actual, expected.cpu())


def test_the_trainer_and_generate_take_a_fitted_model(tmp_path):
    reference = llama()
    model = swt.shard_module(llama(), MESH, memory_limit="4MiB", microbatches=2)
    for each in (reference, model):
        trained(each, tmp_path)
    assert_same_weights(model, reference)
    options = {"max_new_tokens": 4, "do_sample": False}
    close(model.generate(token_rows(), **options), reference.generate(token_rows(), **options))


def test_a_classifier_that_looks_up_each_rows_last_token_takes_one_pass():
    def flops(**options):
        torch.manual_seed(0)
        config = copy.copy(llama().config)
        config.pad_token_id = 0
        model = swt.shard_module(hf.LlamaForSequenceClassification(config), MESH, **options)

        def gradient(tokens):
            loss = model(swt.wrap(tokens), labels=swt.wrap(tokens[:, 0] % 2), use_cache=False).loss
            return swt.unwrap(torch.autograd.grad(loss, model.model.embed_tokens.weight)[0])

        plan = sw.jit(gradient).compile(sw.placeholder((8, 64), sw.int64)).plan
        assert plan.microbatches == options.get("microbatches", 1)
        return plan.flops

    assert flops(microbatches=4) < 1.05 * flops()


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (mlp, {"memory_limit": 1000}, sw.MemoryLimitError, "shard_module: the leanest schedule"),
        (
            lambda: nn.Sequential(*mlp(1), nn.BatchNorm1d(64), nn.Tanh()),
            {"microbatches": 2},
            sw.ShardingError,
            r"test_torch_fitting.py:\d+ needs all 16 rows",
        ),
    ],
)
def test_a_step_that_is_refused_loses_no_weights(make, options, error, message):
    def one_step(model):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        at_the_end(model(rows().to(model[0].weight.device)).square().mean(), optimizer)

    reference, model = make(), swt.shard_module(make(), MESH, **options)
    one_step(reference)
    with pytest.raises(error, match=message):
        one_step(model)
    close(model[0].weight, reference[0].weight)


def test_bad_options_are_refused_before_anything_is_marked():
    model = mlp(1)
    with pytest.raises(sw.ShapeError, match="microbatches: 0 is no count"):
        swt.shard_module(model, MESH, microbatches=0)
    with pytest.raises(sw.ShardingError, match="is no layout"):
        swt.shard_module(model, MESH, "rows", memory_limit=1)
    close(swt.shard_module(model, MESH)(rows().to("mesh")), mlp(1)(rows()))


def peak_of(run):
    """The most that all devices hold while `run` runs, beside what they held before."""
    swt.sync(wait=True)
    others = sw.metrics()["live_bytes"]
    sw.reset_metrics()
    run()
    swt.sync(wait=True)
    return sw.metrics()["peak_bytes"] - others


LIMIT = 3 << 19  # for each of two devices; a step of 64 rows in one part takes several times that


def fitted(model=None, **options):
    options = {"memory_limit": LIMIT, "microbatches": 16} | options
    model = swt.shard_module(mlp(2) if model is None else model, MESH, **options)
    return model, torch.optim.SGD(model.parameters(), 0.01)


def loss_on(model, count=64):
    return model(rows(count).to("mesh")).square().mean()


def test_the_steps_after_a_refused_one_run():
    model, optimizer = fitted()
    refused = []
    for count in (64, 512, 64, 64):
        try:
            at_the_end(loss_on(model, count), optimizer)
        except sw.MemoryLimitError:
            refused.append(count)
    assert refused == [512]


def test_an_update_by_hand_is_stored():
    model, _ = fitted()
    for _ in range(4):
        sw.reset_metrics()
        loss = loss_on(model)
        gradients = torch.autograd.grad(loss, [*model.parameters()])
        with torch.no_grad():
            for weight, gradient in zip(model.parameters(), gradients, strict=True):
                weight -= 0.01 * gradient
        loss.item()
    assert sw.metrics()["compiles"] == 0


@pytest.mark.parametrize("reads", [False, True])
def test_accumulated_gradients_stay_within_the_limit(reads):
    model, optimizer = fitted()

    def run():
        for _ in range(12):
            loss = loss_on(model)
            assert not reads or loss.item() > 0
            loss.backward()
        optimizer.step()

    assert peak_of(run) <= 2 * LIMIT


def test_a_generators_activations_are_not_stored_for_the_step_of_its_critic():
    (generator, own), (critic, theirs) = (fitted(memory_limit=2 * LIMIT) for _ in range(2))

    def run():
        fake = generator(rows(64).to("mesh"))
        at_the_end(loss_on(critic) + critic(fake.detach()).square().mean(), theirs)
        at_the_end(critic(fake).square().mean(), own)

    assert peak_of(run) <= 4 * LIMIT


def test_the_strictest_options_of_two_models_hold():
    teacher, _ = fitted(memory_limit="1GiB", microbatches=None)
    student, optimizer = fitted()

    def run():
        with torch.no_grad():
            small = loss_on(teacher, 2)
        at_the_end(loss_on(student) + small, optimizer)

    assert peak_of(run) <= 2 * LIMIT


class TakesATree(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp(2)

    def forward(self, batch):
        return self.layers(batch["views"][0])


def test_a_batch_may_be_a_tree_and_a_model_that_sees_none_says_so():
    model, optimizer = fitted(TakesATree())
    batch = {"name": "first", "views": [rows(64).to("mesh")]}
    assert peak_of(lambda: at_the_end(model(batch).mean(), optimizer)) <= 2 * LIMIT
    model, optimizer = fitted(TakesATree())
    with pytest.warns(UserWarning, match="TakesATree is being trained, but has seen no batch"):
        at_the_end(model.forward(batch).mean(), optimizer)
