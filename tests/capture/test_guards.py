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
