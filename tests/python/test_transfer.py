"""transfer in one process. job_checks.py has it between processes."""

import copy

import numpy as np
import pytest

import shardwise as sw
from probes import COLUMNS, ROWS, same, uploaded

SERVER = sw.Mesh({"x": 3}, devices=[5, 3, 4])


def served(*shape):
    return uploaded(np.zeros(shape, np.float32), SERVER, COLUMNS)


def test_it_writes_into_existing_shards(pair, normal):
    arrays = [normal(301, 64), normal(2, 7)]
    sources, destinations = (
        [uploaded(a, pair, ROWS) for a in arrays],
        [served(301, 64), served(2, 7)],
    )
    annotation = destinations[0].annotation
    sw.reset_metrics()
    live = sw.metrics()["live_bytes"]
    events = sw.transfer(sources, destinations)
    for event in events:
        event.wait()
    assert [event.done for event in events] == [True, True]
    assert sw.metrics()["bytes_exchanged"] == sum(array.nbytes for array in arrays)
    assert (sw.metrics()["allocations"], sw.metrics()["peak_bytes"]) == (0, live)
    assert destinations[0].annotation == destinations[0].sharding == annotation
    for destination, array in zip(destinations, arrays, strict=True):
        same(destination, array)


def test_earlier_readers_run_first_and_nothing_else_does(pair, normal):
    array, destination = normal(64, 64), served(64, 64)
    source = uploaded(array, pair, ROWS)
    reader, bystander = sw.exp(destination.T) + 1, source * 2
    sw.transfer([source], [destination])
    assert (reader.state, bystander.state) == ("ready", "pending")
    same(reader, np.full((64, 64), 2, np.float32))
    same(destination, array)


def test_a_clone_keeps_its_value(pair, normal):
    array, destination = normal(4, 6), served(4, 6)
    clone = copy.copy(destination)
    sw.transfer([uploaded(array, pair, ROWS)], [destination])
    same(clone, np.zeros((4, 6), np.float32))
    same(destination, array)


def test_a_batch_reads_the_values_from_before_it(pair, normal):
    first, second = normal(4, 6), normal(4, 6)
    a, b = uploaded(first, pair, ROWS), uploaded(second, SERVER, COLUMNS)
    sw.transfer([a, b], [b, a])
    same(a, second)
    same(b, first)


def test_either_end_may_be_pending_or_on_the_host(pair, normal):
    array = normal(4, 6)
    destinations = [sw.shard(sw.zeros((4, 6)), SERVER, COLUMNS), sw.zeros((4, 6)), served(4, 6)]
    events = sw.transfer([sw.shard(array, pair, ROWS) * 1] * 2, destinations[:2])
    sw.transfer([array], destinations[2:], after=events)
    for destination in destinations:
        same(destination, array)


def test_an_event_raises_the_failure_of_its_source(pair, normal):
    destination = served(1, 6)
    (event,) = sw.transfer([uploaded(normal(4, 6), pair, ROWS)[sw.asarray([9])]], [destination])
    with pytest.raises(IndexError, match="index 9"):
        event.wait()
    assert event.done and destination.state == "failed"
    sw.transfer([sw.ones((1, 6))], [destination], after=[event])[0].wait()
    same(destination, np.ones((1, 6), np.float32))


@pytest.mark.parametrize(
    "arguments, error, words",
    [
        (lambda x: ([x], [x, x]), sw.ShapeError, "1 sources and 2 destinations"),
        (lambda x: ([x.T], [x]), sw.ShapeError, r"shape \(3, 2\), but its destination \(2, 3\)"),
        (lambda x: ([x > 0], [x]), sw.DTypeError, "astype"),
        (lambda x: ([x + 1, x + 2], [x, x]), sw.ShapeError, "listed twice"),
        (lambda x: ([sw.placeholder((2, 3), sw.float32)], [x]), sw.StateError, "placeholder"),
        (lambda x: ([x], [x.numpy()]), sw.DTypeError, "`destinations` holds a ndarray"),
        (lambda x: (x, x), sw.DTypeError, "`sources` is a Tensor"),
        (lambda x: ([x], [x], [None]), sw.DTypeError, "`after` holds a NoneType"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, words):
    x = served(2, 3)
    with pytest.raises(error, match=f"transfer: .*{words}"):
        sw.transfer(*arguments(x))
    same(x, np.zeros((2, 3), np.float32))


def test_it_cannot_be_traced():
    with pytest.raises(sw.StateError, match="outside"):
        sw.jit(lambda x: sw.transfer([x], [x + 1]))(served(2, 3))
