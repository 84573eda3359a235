"""Changes to code that Dynamo's own guards miss take effect at the next unroll."""

import sys
import types

import pytest
import torch

import rnncells
from helpers.support import assert_close
from helpers.tracing import python_loop

PROGRAM = """
import collections, torch, rnncells

class Base:
    def inherited(self, y): return y

class Helper(Base):
    gain = 1.0
    def method(self, y): return y
    def __getitem__(self, i): return 1.0
    @classmethod
    def shared(cls, y): return y

class Options:
    def __getattr__(self, name):
        if name != "gain": raise AttributeError(name)
        return 1.0

class Table(dict):
    __getattr__ = lambda self, name: self[name] if name in self else getattr({{}}, name)

class Pair(collections.namedtuple("Pair", "a")):
    def method(self, y): return y

class Cell(rnncells.Cell):
    def initial_state(self, x): return torch.zeros_like(x)
    def forward(self, x, h):
        y = x + h
        y = {}
        return y, y

def function(y, gain=1.0): return y * gain
def twice(self, y): return 2 * y

helper, options, pair, linear = Helper(), Options(), Pair(1), torch.nn.Linear(4, 4)
library, table = type(torch)("library"), Table(gain=1.0)
"""

CHANGES = {
    "helper.inherited(y)": "Base.inherited = twice",
    "helper.inherited(+y)": "Helper.inherited = twice",
    "helper.method(y)": "Helper.method.__code__ = twice.__code__",
    "helper.method(+y)": "helper.method = torch.sin",
    "helper[0] * y": "Helper.__getitem__ = lambda self, i: 2.0",
    "Helper.shared(y)": "Helper.shared = classmethod(twice)",
    "Helper.gain * y": "Helper.gain = 2.0",
    "Helper().method(y)": "Helper.method = twice",
    "pair.method(y)": "Pair.method = twice",
    "options.gain * y": "options.gain = 2.0",
    "y * options.gain": "Options.gain = 2.0",
    "table.gain * y": "table['gain'] = 2.0",
    "y * table.gain": "table.gain = 2.0",
    "function(y)": "function.__defaults__ = (2.0,)",
    "getattr(library, 'gain', 1.0) * y": "library.gain = 2.0",
    "getattr(helper, 'new', 1.0) * y": "helper.new = 2.0",
    "abs(y)": "abs = torch.sin",
    "linear(y)": "patch.setattr(torch.nn.Linear, 'forward', twice)",
    "y.tanh()": "patch.setattr(torch.Tensor, 'tanh', lambda y: y.sin())",
}
COMPILED = ["helper.inherited(y)", "options.gain * y", "linear(y)"]


@pytest.mark.parametrize(
    ("step", "compiled"), [(step, False) for step in CHANGES] + [(step, True) for step in COMPILED]
)
def test_changed_code_is_not_stale(step, compiled, monkeypatch):
    torch.compiler.reset()
    program = types.ModuleType(f"program{list(CHANGES).index(step)}_{compiled}")
    monkeypatch.setitem(sys.modules, program.__name__, program)
    exec(PROGRAM.format(step), vars(program))
    layer, x = rnncells.Recurrent(program.Cell()), torch.randn(2, 3, 4)
    call = torch.compile(layer, fullgraph=True, backend="eager") if compiled else layer
    with rnncells.use_backend("cpu"):
        before = call(x)[0]
        program.patch = monkeypatch
        exec(CHANGES[step], vars(program))
        assert_close(call(x), python_loop(layer.cell, x))
        assert not torch.allclose(call(x)[0], before)


SCRIPT = compile(
    """
def step(x, h):
    return x + GAIN * h, SCALE * h

def counting(x, h):
    global GAIN
    GAIN += 1
    return x * GAIN, h
""",
    "script.py",
    "exec",
)


def run_script(monkeypatch, is_registered, **names):
    """A new module of the same name and the same code each time, as Streamlit makes."""
    script = types.ModuleType(f"script_{is_registered}")
    vars(script).update(names)
    if is_registered:
        monkeypatch.setitem(sys.modules, script.__name__, script)
    exec(SCRIPT, vars(script))
    return script


@pytest.mark.filterwarnings("ignore:this step runs in a slow")
@pytest.mark.parametrize("is_registered", [True, False])
def test_a_script_that_runs_again_reads_its_own_globals(is_registered, monkeypatch):
    x, h = torch.randn(2, 3, 4), torch.randn(3, 4)

    def check(script):
        with rnncells.use_backend("cpu"):
            y = rnncells.scan(script.step, x, h)[0]
        assert_close(y, x + script.GAIN * torch.stack([h, script.SCALE * h]))

    for gain in (2.0, 3.0):
        check(script := run_script(monkeypatch, is_registered, GAIN=gain, SCALE=torch.randn(4)))
    script.SCALE, script.unrelated = torch.randn(4), 1
    check(script)
    script.GAIN = 4.0
    check(script)
    assert_close(rnncells.scan(script.counting, x, h)[0][1], 6 * x[1])
    assert script.GAIN == 6
