"""``revert`` of an exported program."""

import io
import subprocess
import sys

import pytest
import torch

import rnncells
from helpers.exported import Gated, Masked, arguments, free_sizes
from helpers.paths import DATA
from helpers.support import assert_close, evaluate
from rnncells import Recurrent

pytestmark = pytest.mark.filterwarnings("ignore")


def spaces(program):
    """The namespaces of its operators."""
    graphs = [module.graph for module in program.graph_module.modules()]
    return {getattr(x.target, "namespace", "aten") for graph in graphs for x in graph.nodes}


@pytest.mark.parametrize(
    ("make", "masks"),
    [
        (lambda: rnncells.GRU(4, 6, batch_first=True), 0),
        (lambda: Recurrent(Gated()), 2),
    ],
    ids=["layer", "user's"],
)
def test_sizes_stay_free(make, masks):
    model = Masked(make()).eval()
    program = torch.export.export(model, arguments(5, 3, masks), dynamic_shapes=free_sizes(masks))
    reverted = rnncells.revert(program)
    assert (spaces(reverted), spaces(program)) == ({"aten", "higher_order"}, {"aten", "rnncells"})
    for sizes in [(7, 4), (1, 1)]:
        args = arguments(*sizes, masks)
        with torch.no_grad():
            assert_close(reverted.module()(*args), model(*args))


@pytest.mark.parametrize("is_decomposed", [False, True])
def test_a_fixed_length_is_unrolled_and_trains(is_decomposed):
    model, args = rnncells.LSTM(4, 6, proj_size=3), arguments(2, 3, 0)
    program = torch.export.export(model, args)
    reverted = rnncells.revert(program.run_decompositions() if is_decomposed else program)
    assert spaces(reverted) == {"aten"}
    assert_close(*(evaluate(m, args, dtype=torch.float32) for m in (reverted.module(), model)))


def test_a_program_of_the_first_release():
    saved = torch.load(DATA / "stored" / "version1.pt")
    reverted = rnncells.revert(torch.export.load(DATA / "stored" / "version1.pt2"))
    assert "rnncells" not in spaces(reverted)
    with torch.no_grad():
        assert_close(reverted.module()(*saved["args"]), saved["results"])


def test_it_loads_without_rnncells_although_its_state_was_named(tmp_path):
    model, x = Recurrent(rnncells.LSTMCell(4, 6)), torch.randn(2, 3, 4)
    state = rnncells.LSTMState(torch.randn(3, 6), torch.randn(3, 6))
    program = torch.export.export(model, (x, state))
    torch.export.save(rnncells.revert(program), tmp_path / "model.pt2")
    script = (
        "import sys, torch\n"
        "sys.modules['rnncells'] = None\n"
        "program = torch.export.load(sys.argv[1])\n"
        "torch.save(program.module()(*program.example_inputs[0]), sys.stdout.buffer)"
    )
    command = [sys.executable, "-c", script, tmp_path / "model.pt2"]
    found = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    assert_close(torch.load(io.BytesIO(found)), model(x, state))
    assert type(program.module()(x, state)[1]) is rnncells.LSTMState


def test_preserved_signatures_are_refused():
    model, args = torch.nn.Sequential(rnncells.GRU(4, 6)), arguments(2, 3, 0)
    program = torch.export.export(model, args, preserve_module_call_signature=("0",))
    with pytest.raises(ValueError, match="export without preserve_module_call_signature"):
        rnncells.revert(program)
