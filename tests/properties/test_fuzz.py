"""Damaged weight files and stored step graphs, under a cap on memory and time.

``RNNCELLS_EXAMPLES=100000`` makes this a long run. A failure names the seed of its case.
"""

import collections
import dataclasses
import json
import math
import os
import random
import struct

import numpy as np
import pytest
import torch

import rnncells
from helpers.golden import DATA
from helpers.isolated import isolated, linux_only, spare_memory
from helpers.random_graphs import Builder, with_gradients
from helpers.support import CPU_TARGETS, assert_close, on_target
from helpers.user_cells import Custom
from rnncells.backends.walk import Walk
from rnncells.compiler.ir import stored
from rnncells.compiler.ir.checks import CheckFailed
from rnncells.compiler.ir.graph import PER_ROW, ancestors, descendants
from rnncells.compiler.ir.operations import ELEMENTWISE, OPERATIONS
from rnncells.interop import files, load_gluon
from rnncells.runtime import fused

pytestmark = linux_only
EXAMPLES = int(os.environ.get("RNNCELLS_EXAMPLES", "400"))
SHAPED = DATA.parent / "stored" / "graphs-version2.json"
EDGES = [-1, 0, 1, 2, 3, 7, 33, 2**16, 2**20, 2**30, 2**31, 2**32, 2**40, 2**62, 2**63, 2**64 - 1]


def fuzz(case, *args):
    """How often each outcome came about."""
    outcomes = collections.Counter()
    with spare_memory(1 << 30):
        for seed in range(EXAMPLES):
            torch.manual_seed(seed)
            try:
                outcomes[case(random.Random(seed), *args)] += 1
            except Exception as error:
                raise AssertionError(f"seed {seed}") from error
    return outcomes


def assert_both_outcomes(case, *args):
    outcomes = isolated(fuzz, case, *args, seconds=300 + EXAMPLES // 10)
    print(outcomes)
    assert min(outcomes["refused"], outcomes["right"]) > EXAMPLES // 50, outcomes


def damage_bytes(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        ends = [rng.randrange(96), len(data) - rng.randrange(96)]  # where the headers are
        at, other = (
            max(0, rng.choice([*ends, rng.randint(0, len(data))])),
            rng.randint(0, len(data)),
        )
        old = data[at : at + rng.choice([1, 1, 4, 40])]
        flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in old)
        choices = [flipped, flipped, rng.randbytes(len(old)), b"", old * 2, data[other : other + 9]]
        data[at : at + len(old)] = rng.choice(choices)
    return bytes(data)


def params_fields(arrays):
    """A ``.params`` file as its fields: bytes, or a format and a number."""
    fields = [("Q", 0x112), ("Q", 0), ("Q", len(arrays))]
    for x in arrays.values():
        fields += [("I", 0xF993FAC9), ("I", 0), ("I", x.ndim), *(("Q", n) for n in x.shape)]
        fields += [("I", 1), ("I", 0), ("I", 0), x.tobytes()]
    fields.append(("Q", len(arrays)))
    return fields + [field for name in arrays for field in (("Q", len(name)), name.encode())]


def damage_fields(rng, fields):
    for _ in range(rng.choice([1, 1, 2, 3])):
        at = rng.randrange(len(fields))
        if type(fields[at]) is tuple and rng.random() < 0.8:
            kind, number = fields[at]
            number = rng.choice([*EDGES, number - 1, number + 1, 2 * number])
            fields[at] = kind, number % 256 ** struct.calcsize(kind)
        else:
            fields[at : at + 1] = rng.choice([[], [fields[at]] * 2, [rng.choice(fields)]])
    return b"".join(x if type(x) is bytes else struct.pack("<" + x[0], x[1]) for x in fields)


def weights_case(rng, folder):
    layer, path = rnncells.LSTM(4, 6, 3, bidirectional=True), folder / "damaged"
    before = rnncells.flatten_rnn_params(layer).detach()
    pieces = rnncells.split_rnn_params(before.numpy() + 1, "lstm", 3, 4, 6, True)
    kind = rng.choice(["fields", "fields", "bytes", "npz"])
    if kind == "fields":
        arrays = rng.choice([pieces, {"rnn_param": before.numpy() + 1}])
        path.write_bytes(damage_fields(rng, params_fields(arrays)))
    elif kind == "bytes":
        whole = rng.choice(sorted(DATA.glob("*.params"))).read_bytes()
        path.write_bytes(damage_bytes(rng, whole))
    else:
        rng.choice([np.savez, np.savez_compressed])(folder / "whole", rnn_param=before.numpy() + 1)
        path.write_bytes(damage_bytes(rng, (folder / "whole.npz").read_bytes()))
    try:
        load_gluon(layer, path)
    except ValueError as error:
        assert not isinstance(error.__cause__, MemoryError)
        assert torch.equal(rnncells.flatten_rnn_params(layer), before)
        return "refused"
    loaded = rnncells.flatten_rnn_params(layer).detach()
    if kind == "npz":  # only this format has a checksum
        assert torch.equal(loaded, before + 1)
    else:
        data = path.read_bytes()
        assert all(x.tobytes() in data for x in files.read(path, "", allow_params=True).values())
    return "right"


def test_damaged_weight_files(tmp_path):
    assert_both_outcomes(weights_case, tmp_path)


TEXT = '"); import os; /* #include'
ODD = [None, True, 1.5, -0.0, 1e300, math.inf, math.nan, "1", TEXT, [], [0], [[]], {}, {"0": 0}]


def damage_a_field(rng, fields):
    holder, key = fields, rng.choice([*fields, *["nodes"] * 6])
    while isinstance(holder[key], list) and holder[key] and rng.random() < 0.9:
        holder, key = holder[key], rng.randrange(len(holder[key]))
    old, kind = holder[key], rng.random()
    if kind < 0.1:
        del holder[key]
    elif kind < 0.2 and isinstance(old, list):
        holder[key] = old + old[-1:]
    elif kind < 0.8 and isinstance(old, bool | int | float | str):
        near = list(OPERATIONS) if isinstance(old, str) else [old - 1, old + 1, -old, *EDGES]
        holder[key] = type(old)(rng.choice(near))
    else:
        holder[key] = rng.choice(ODD)


def graft_a_node(rng, fields):
    """A change that keeps the widths in agreement, so that it gets past the first checks."""
    nodes = fields["nodes"]
    at = rng.randrange(len(nodes))
    width, end = nodes[at][1], len(nodes)
    alike = [i for i in range(at) if nodes[i][1] == width]
    if alike and rng.random() < 0.7:
        op = rng.choice(list(ELEMENTWISE))
        nodes[at] = [op, width, rng.choices(alike, k=ELEMENTWISE[op].arity), [], 0.0]
        return
    wide, copies = rng.choice([1, 2, 33, 2**20, 2**30]), rng.choice([1, 2, 70])
    nodes += rng.choice(
        [
            [["sum", 1, [at], [], 0.0], ["spread", wide, [end], [], 0.0]],
            [["const", wide, [], [], rng.choice([0.5, -0.0, math.inf])]],
            [["cat", copies * width, [at] * copies, [], 0.0]],
            [["slice", 1, [at], [], float(rng.randrange(width))]],
        ]
    )
    if rng.random() < 0.5:
        nodes.append(["sum", 1, [len(nodes) - 1], [], 0.0])
    fields["outputs"].append(len(nodes) - 1)


def call_for(rng, graph):
    steps, batch, directions = rng.randint(1, 3), rng.choice([1, 3]), rng.choice(["f", "b", "fb"])
    directions = directions[:1] if graph.is_shaped else directions
    shapes = [[batch if n == PER_ROW else n for n in shape] for shape in graph.params]
    lengths = torch.randint(steps + 1, (batch,)) if rng.random() < 0.3 else None
    operands = [torch.randn(steps, batch, width) for width in graph.inputs]
    operands += [torch.randn(len(directions), batch, width) for width in graph.states]
    operands += [torch.randn(s) / math.sqrt(max(s)) for s in shapes * len(directions)]
    return [x.double().requires_grad_() for x in operands], directions, lengths


def flat_graph(rng):
    return Builder(rng).graph()


def shaped_graph(rng):
    return stored.loads(rng.choice(json.loads(SHAPED.read_text()))["graph"])


def graph_case(rng, make):
    whole = make(rng)
    text = stored.dumps(whole)
    if (damage := rng.choice([None, damage_a_field, damage_a_field, graft_a_node])) is None:
        text = damage_bytes(rng, text.encode()).decode("latin-1")
    else:
        fields = json.loads(text)
        for change in [graft_a_node] * rng.choice([0, 0, 2]) + [damage]:
            change(rng, fields)
        text = json.dumps(fields)
    operands, directions, lengths = call_for(rng, whole)

    def run():
        return torch.ops.rnncells.loop(operands, text, "cpu", directions, False, lengths, None)

    with on_target(rng.choice(CPU_TARGETS)):
        try:
            results = run()
        except ValueError as error:
            assert str(error).startswith(("cannot read the stored step graph", "expected"))
            return "refused"
        except CheckFailed:
            return "failed a check"
        graph = stored.loads(text)
        assert_holds_no_text(graph)
        actual = with_gradients(results, operands)
        with torch.no_grad():
            inferred = run()
    walk = Walk(*operands[0].shape[:2], tuple(d == "b" for d in directions), False, lengths)
    nodes = ancestors(graph.outputs + graph.updates)
    rules = descendants(nodes, lambda x: x.op == "incoming")
    laid_open = dataclasses.replace(
        graph, outputs=(*graph.outputs, *(x for x in nodes if x not in rules))
    )
    expected, every_value = (
        with_gradients(fused.plainly(fused.Loop(g, walk, "cpu", None), operands), operands)
        for g in (graph, laid_open)
    )
    if not all(x.abs().max() < 1e6 for part in every_value for x in part):
        return "ran, near a pole"  # where the order of operations decides
    torch.testing.assert_close([*actual, inferred], [*expected, expected[0]], rtol=1e-6, atol=1e-6)
    return "right"


def assert_holds_no_text(graph):
    """Kernels are printed from the graph alone, so this is all that can reach their source."""
    fields = json.loads(stored.dumps(graph))
    assert all(op in list(OPERATIONS) for op, *_ in fields["nodes"])
    rest = [[x[1:] for x in fields["nodes"]], graph.inputs, graph.states, graph.params]
    assert {type(x) for x in torch.utils._pytree.tree_leaves(rest)} <= {int, bool, float}


@pytest.mark.parametrize("make", [flat_graph, shaped_graph])
def test_damaged_step_graphs(make):
    assert_both_outcomes(graph_case, make)


def with_nodes(*nodes):
    """A step whose output is the last of these nodes, which follow its input of 100 columns."""
    nodes = [["load", 100, [], [[0, 0, 0, False]], 0.0], *nodes]
    fields = {"version": 1, "inputs": [100], "states": [], "params": [], "updates": []}
    return json.dumps(fields | {"nodes": nodes, "outputs": [len(nodes) - 1]})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_nodes(["tanh_grad", 100, [0, 0], [], 0.0]), "node 1 is not valid"),
        (with_nodes(["load", 100, [], [[0, 0, 0, False]], -0.0]), "cannot have the value -0.0"),
        (with_nodes(["const", 1, [], [], "1"]), "cannot have the value '1'"),
        (with_nodes(["const", 2**30, [], [], 1.0], ["sum", 1, [1], [], 0.0]), "1073741824 columns"),
        (with_nodes(["cat", 7000, [0] * 70, [], 0.0]), "more than 64 pieces"),
        ('{"version": 1}', "lacks the field 'inputs'"),
    ],
    ids=lambda x: x[-20:],
)
def test_invalid_stored_graphs_are_refused(text, message):
    with pytest.raises(ValueError, match=message):
        stored.loads(text)


def test_a_step_too_wide_to_store_takes_the_plain_loop():
    cell = Custom(lambda cell, y, h: y * h[:, :1].expand(-1, 3_000_000).mean(1, keepdim=True))
    x, h = torch.randn(3, 2, 4), torch.randn(2, 6)
    with pytest.warns(UserWarning, match="3000000 columns"):
        actual = cell.unroll(x, h)
    with on_target("reference"):
        assert_close(actual, cell.unroll(x, h))


def test_a_member_of_an_npz_file_is_checked_to_its_end(tmp_path):
    path, layer = tmp_path / "w.npz", rnncells.LSTM(20, 20)
    np.savez(path, rnn_param=rnncells.flatten_rnn_params(layer).detach().double().numpy())
    path.write_bytes(path.read_bytes().replace(b"<f8", b"<f4"))
    with pytest.raises(ValueError, match=r"cannot read .*w\.npz"):
        load_gluon(layer, path)
