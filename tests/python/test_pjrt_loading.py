"""Finding and calling plugins: the CPU's, broken ones, and a spy in front of the real one."""

import ctypes
import gc
import pickle
import subprocess
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from jobs import run_job
from probes import COLUMNS, ROWS, same, uploaded

FIXTURES = Path(__file__).with_name("fixtures")
PACKAGE = Path(metadata.distribution("xla-cpu-pjrt").locate_file("xla_plugins/xla_cpu_pjrt"))
ARRAY = np.arange(35, dtype=np.float32).reshape(5, 7)


def compile_cpp(*arguments):
    includes = [f"-I{PACKAGE / 'include'}", f"-I{Path(__file__).parents[2] / 'src'}"]
    command = ["c++", "-std=c++20", "-fpermissive", "-w", *includes, *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def library_of(source, path, *flags):
    compile_cpp("-shared", "-fPIC", source, "-o", path, *flags)
    return path


@pytest.fixture(scope="module")
def spy_path(tmp_path_factory):
    real = f'-DREAL_PLUGIN="{PACKAGE / "xla_cpu_pjrt.so"}"'
    return library_of(FIXTURES / "pjrt_spy.cpp", tmp_path_factory.mktemp("spy") / "spy.so", real)


class Spy:
    def __init__(self, path):
        self.mesh = sw.Mesh({"x": 3}, backend=sw.PjrtBackend(path))
        self.library = ctypes.CDLL(path)

    def __getitem__(self, name):
        return ctypes.c_int.in_dll(self.library, name).value

    def __setitem__(self, name, value):
        ctypes.c_int.in_dll(self.library, name).value = value


@pytest.fixture
def spy(spy_path):
    """Every test that has it also shows that all errors, events and buffers are freed."""
    spy = Spy(spy_path)
    yield spy
    spy["refusal"] = spy["late_failure"] = 0
    gc.collect()
    sw.sync()
    assert [spy[f"live_{kind}"] for kind in ("errors", "events", "buffers")] == [0, 0, 0]


def test_our_abi_is_that_of_the_real_header():
    compile_cpp("-fsyntax-only", FIXTURES / "pjrt_abi.cpp")


def test_equal_arguments_give_the_same_backend():
    backend = sw.PjrtBackend("cpu")
    assert backend == sw.PjrtBackend(PACKAGE / "xla_cpu_pjrt.so", {})
    assert backend != sw.PjrtBackend("cpu", {"cpu_device_count": 2})
    mesh = sw.Mesh({"x": 2}, backend=backend)
    assert mesh.backend == mesh.submesh(x=slice(1)).backend == backend
    assert pickle.loads(pickle.dumps(mesh)) == mesh != sw.Mesh({"x": 2})


def test_a_name_finds_the_latest_installed_package(tmp_path, monkeypatch):
    for package in ("xla_toy12", "xla_toy13", "xla_toys"):
        (tmp_path / "jax_plugins" / package).mkdir(parents=True)
        (tmp_path / "jax_plugins" / package / "xla_toy_plugin.so").write_text("no library")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(sw.FormatError, match=r"xla_toy13/xla_toy_plugin.so is no PJRT plugin"):
        sw.PjrtBackend("toy")


@pytest.mark.parametrize(
    "arguments, error, message",
    [
        (["nothing"], sw.FormatError, 'no plugin named "nothing" is installed'),
        ([""], sw.FormatError, 'no plugin named "" is installed'),
        (["./absent.so"], sw.FormatError, "cannot open ./absent.so: No such file"),
        ([FIXTURES], sw.FormatError, "it is not a file"),
        ([__file__], sw.FormatError, "test_pjrt_loading.py is no PJRT plugin"),
        ([sw._core.__file__], sw.FormatError, "does not export GetPjrtApi"),
        ([None], sw.DTypeError, "Give a path"),
        (["cpu", {"x": [1]}], sw.DTypeError, "Give a dict from names to"),
        (["cpu", {"visible_devices": "0,"}], sw.ShapeError, "visible_devices is no list"),
        (["cpu", {"cpu_device_count": 0}], sw.ShapeError, "cpu_device_count"),
        (["cpu", {"cpu_device_count": "4"}], sw.ShapeError, "cpu_device_count"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        sw.PjrtBackend(*arguments)


def test_a_plugin_that_was_cut_short_is_refused(spy_path, tmp_path):
    (tmp_path / "half.so").write_bytes(spy_path.read_bytes()[:20_000])
    with pytest.raises(sw.FormatError, match=r"half.so is no PJRT plugin: it is cut short"):
        sw.PjrtBackend(tmp_path / "half.so")


@pytest.mark.parametrize(
    "table, message",
    [
        ("{sizeof(PJRT_Api), nullptr, {24, nullptr, 1, 3}}", "has version 1.3 of the PJRT API"),
        ("{200, nullptr, {24, nullptr, 0, 9}}", "too old: its PJRT API 0.9 has 20 functions"),
        ("{sizeof(PJRT_Api), nullptr, {24, nullptr, 0, 81}}", "lacks function 3"),
    ],
)
def test_versions_and_sizes_are_checked(tmp_path, table, message):
    function = f'extern "C" void* GetPjrtApi() {{ static PJRT_Api api{table}; return &api; }}'
    (tmp_path / "odd.cpp").write_text(f'#include "pjrt_c_api.h"\n{function}')
    with pytest.raises(sw.Error, match=message):
        sw.PjrtBackend(library_of(tmp_path / "odd.cpp", tmp_path / "odd.so"))


LIMIT = "xla_cpu_collective_call_terminate_timeout_seconds"


@pytest.mark.parametrize(
    "known, own, seen",
    [
        (LIMIT, None, f"--{LIMIT}=2000000000 "),
        (LIMIT, "--mine", f"--{LIMIT}=2000000000 --mine"),
        (LIMIT, "flags.txt", "flags.txt"),
        ("other", "--mine", "--mine"),
    ],
)
def test_the_cpu_plugin_is_told_to_wait_for_a_busy_device(tmp_path, monkeypatch, known, own, seen):
    (tmp_path / "cpu.cpp").write_text(f"""
        extern "C" {{
        char* getenv(const char*);
        char* strdup(const char*);
        char known[] = "{known}", *seen;
        void* GetPjrtApi() {{ seen = strdup(getenv("XLA_FLAGS")); return nullptr; }}
        }}""")
    path = library_of(tmp_path / "cpu.cpp", tmp_path / "xla_cpu_toy.so")
    monkeypatch.setenv("XLA_FLAGS", own or "")
    if own is None:
        monkeypatch.delenv("XLA_FLAGS")
    with pytest.raises(sw.FormatError, match="it has no version"):
        sw.PjrtBackend(path)
    assert ctypes.c_char_p.in_dll(ctypes.CDLL(path), "seen").value.decode() == seen
    left = subprocess.run(["printenv", "XLA_FLAGS"], capture_output=True, text=True).stdout
    assert left == ("" if own is None else own + "\n")


def test_too_few_devices():
    backend = sw.PjrtBackend("cpu", {"cpu_device_count": 2})
    assert backend.device_count == 2
    for shape, devices in ({"x": 3}, None), ({"x": 1}, [2]):
        with pytest.raises(sw.ShardingError, match=r"no device 2, .* has only 2 devices"):
            sw.Mesh(shape, devices, backend)


@pytest.mark.parametrize(
    "code, name, error",
    [(8, "RESOURCE_EXHAUSTED", sw.MemoryLimitError), (13, "INTERNAL", sw.Error)],
)
def test_a_refused_run_is_our_error_and_donates_nothing(spy, code, name, error):
    x, step = uploaded(ARRAY, spy.mesh, ROWS), sw.jit(lambda x: x + 1, donate=0)
    spy["refusal"] = code
    with pytest.raises(error, match=f"the plugin spy.so reports {name}: as asked"):
        step(x)
    spy["refusal"] = 0
    same(step(x), ARRAY + 1)


def test_a_run_that_fails_later_fails_its_results(spy):
    x, step = uploaded(ARRAY, spy.mesh, ROWS), sw.jit(lambda x: x + 1)
    spy["late_failure"] = 15
    y = step(x)
    sw.sync()
    spy["late_failure"] = 0
    assert y.state == "failed"
    with pytest.raises(sw.Error, match=r"launch: .* DATA_LOSS: as asked"):
        step(y).numpy()
    same(y.copy_(x), ARRAY)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, mesh: x.copy_(-ARRAY),
        lambda x, mesh: x.copy_(uploaded(-ARRAY, mesh, COLUMNS)),
        lambda x, mesh: x.copy_(uploaded(-ARRAY, sw.Mesh({"x": 2}), ROWS)),
        lambda x, mesh: sw.jit(lambda x: -x, donate=0)(x),
        lambda x, mesh: (
            sw.transfer([uploaded(-ARRAY, sw.Mesh({"x": 2}, [2, 0], mesh.backend), COLUMNS)], [x])
            and x
        ),
    ],
    ids=["from the host", "from a layout", "from the CPU backend", "donation", "transfer"],
)
def test_a_destination_keeps_its_memory(spy, write):
    x = uploaded(ARRAY, spy.mesh, ROWS)
    spy["reused_buffers"] = 0
    same(write(x, spy.mesh), -ARRAY)
    assert spy["reused_buffers"] == 3


def test_saving_reads_each_byte_once(spy, tmp_path):
    array = np.arange(6 << 20, dtype=np.float32).reshape(3, -1)
    x = uploaded(array, spy.mesh, ROWS)
    spy["bytes_read"] = 0
    sw.save(tmp_path / "saved", {"x": x})
    assert spy["bytes_read"] == array.nbytes


def span_two_processes(spy_path):
    with pytest.raises(sw.ShardingError, match="has no device in process 1"):
        sw.PjrtBackend("cpu")
    backend = sw.PjrtBackend(spy_path)
    x = sw.shard(ARRAY, sw.Mesh({"x": 4}, backend=backend), COLUMNS)
    assert [shard.coordinate[0] // 2 for shard in x.shards()] == [sw.process_index()] * 2
    same(x, ARRAY)
    y = sw.shard(ARRAY, sw.Mesh({"x": 2}, [1, 3], backend), ROWS)
    same(y.T @ y, ARRAY.T @ ARRAY)
    with pytest.raises(IndexError, match="index 5"):
        y[np.array([5])].numpy()


def test_processes_share_a_store_and_hold_their_own_shards(spy_path):
    output = run_job(span_two_processes, spy_path, processes=2, SHARDWISE_TIMEOUT="60")
    assert "0 got 1, again, error 4, error 5" in output  # DEADLINE_EXCEEDED, then NOT_FOUND
    assert "1 got 0, again, error 4, error 5" in output
