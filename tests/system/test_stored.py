"""What earlier releases saved still loads, and gives what it gave."""

import json
import runpy

import pytest
import torch

import rnncells
from helpers.paths import DATA
from helpers.support import assert_close, on_target
from rnncells.compiler.ir.operations import OPERATIONS

STORED = DATA / "stored"
MAKER = runpy.run_path(str(STORED / "make_modules.py"))
releases = pytest.mark.parametrize(
    "path", sorted(STORED.glob("modules-*.pt")), ids=lambda path: path.stem
)


@releases
@torch.no_grad()
def test_whole_modules_and_state_dicts(path):
    saved, fresh = torch.load(path, weights_only=False)["modules"], MAKER["modules"]()
    for name, (whole, state_dict, x, expected) in saved.items():
        module = fresh[name][0]
        module.load_state_dict(state_dict)
        if isinstance(module, rnncells.Stateful):  # its state is not in the state dict
            module.state = whole.state
        assert_close([MAKER["run"](m, x) for m in (whole, module)], [expected] * 2)


def test_every_public_module_is_stored():
    public = [getattr(space, name) for space in (rnncells, rnncells.nn) for name in space.__all__]
    kinds = {x for x in public if isinstance(x, type) and issubclass(x, torch.nn.Module)}
    stored = {type(part) for module, _ in MAKER["modules"]().values() for part in module.modules()}
    assert kinds - stored == {rnncells.Cell}


@releases
def test_a_program_with_every_operation(path):
    x, expected = torch.load(path, weights_only=False)["program"]
    program = torch.export.load(path.with_suffix(".pt2"))
    (loop,) = program.graph.find_nodes(op="call_function", target=torch.ops.rnncells.loop.default)
    assert len({op for op, *_ in json.loads(loop.args[1])["nodes"]}) >= 35
    with rnncells.use_backend("cpu"):
        assert_close(program.module()(x), expected)


GRAPHS = json.loads((STORED / "graphs-version2.json").read_text())


@pytest.mark.parametrize("target_name", ["interpreter", "cpu"])
@pytest.mark.parametrize("saved", GRAPHS, ids=lambda saved: saved["name"])
def test_graphs_of_version_2(saved, target_name):
    operands, expected = (
        [torch.tensor(x, dtype=torch.float64) for x in saved[key]]
        for key in ("operands", "expected")
    )
    with on_target(target_name):
        actual = runpy.run_path(str(STORED / "make_graphs.py"))["run"](saved["graph"], operands)
    assert_close(actual, expected)


def test_every_shaped_operation_is_stored():
    found = {op for saved in GRAPHS for op, *_ in json.loads(saved["graph"])["nodes"]}
    new = {name for name, row in OPERATIONS.items() if "shaped" in row.traits}
    wanted = {name for name in new if "program_only" not in OPERATIONS[name].traits}
    assert found >= {*wanted, "custom", "incoming"}
