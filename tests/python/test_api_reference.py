"""docs/api.md lists all that is public, with its true signature, and nothing else."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import shardwise as sw
import shardwise.torch as swt
from shardwise._cli import COMMANDS

ROOT = Path(__file__).parents[2]
MODULES = {"sw": sw, "sw.nn": sw.nn, "sw.optim": sw.optim, "sw.random": sw.random, "swt": swt}
PAGE = (ROOT / "docs/api.md").read_text()


def entries(text):
    """The code in the first column of the tables."""
    cells = re.findall(r"(?m)^\| (.*?) \|.*\n(?!\|-)", text)
    return [entry for cell in cells for entry in re.findall("`(.*?)`", cell)]


def section(title):
    return PAGE.split(f"\n## {title}\n")[1].split("\n## ")[0]


def listed():
    """Each full name, and its parameters if they are shown."""
    found, owner = {}, None
    for entry in entries(PAGE.split("\n## Commands\n")[0]):
        prefix, name, parameters = re.fullmatch(r"(?:([\w.]+)\.)?(\w+)(\(.*\))?", entry).groups()
        owner = prefix or owner
        found[f"{owner}.{name}"] = parameters
    return found


def members_of(kind):
    names = {*dir(kind), *getattr(kind, "__annotations__", ())}
    inherited = dir(Exception) if issubclass(kind, Exception) else ()
    return [name for name in names if name[0] != "_" and name not in inherited]


def public():
    found = {}
    for owner, module in MODULES.items():
        for name in module.__all__:
            value = getattr(module, name)
            if not inspect.ismodule(value):
                found[f"{owner}.{name}"] = value
            if inspect.isclass(value) and name[0] != "_":
                found |= {f"{name}.{m}": getattr(value, m, None) for m in members_of(value)}
    return found


def parameters_in(text):
    """The names and defaults in a signature, without `self`, `/` and annotations."""
    given = ast.parse(f"def f{text}: ...").body[0].args
    names = [a.arg for a in (*given.posonlyargs, *given.args) if a.arg != "self"]
    keywords = [a.arg for a in given.kwonlyargs]
    starred = [a and a.arg for a in (given.vararg, given.kwarg)]
    defaults = [d and ast.literal_eval(d) for d in (*given.defaults, *given.kw_defaults)]
    return names, keywords, starred, defaults


def signature_of(value):
    native = value.__init__ if inspect.isclass(value) else value
    if hasattr(native, "__nb_signature__"):  # its docstring starts with its signature
        return re.match(r"\w+(\(.*\)) -> ", native.__doc__)[1]
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def test_the_python_names():
    assert set(listed()) == set(public())


def test_all_leaves_out_no_name():
    for module in (sw, sw.nn, sw.random, swt):
        assert {name for name in vars(module) if name[0] != "_"} - {"torch"} <= set(module.__all__)


@pytest.mark.parametrize("name", [name for name, shown in listed().items() if shown])
def test_a_signature(name):
    assert parameters_in(listed()[name]) == parameters_in(signature_of(public()[name]))


def test_the_commands():
    assert [entry.split()[1] for entry in entries(section("Commands"))] == list(COMMANDS)


def test_the_environment_variables():
    patterns = ("src/**/*.cpp", "src/**/*.h", "python/**/*.py", "tests/python/*.py")
    code = "".join(path.read_text() for pattern in patterns for path in ROOT.glob(pattern))
    shown = {entry.split("=")[0] for entry in entries(section("Environment variables"))}
    assert shown == set(re.findall(r'"(SHARDWISE_\w+)"', code))


def test_the_headers():
    assert set(entries(section("C++"))) == {h.name for h in ROOT.glob("include/shardwise/*.h")}
