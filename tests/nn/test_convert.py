"""``convert`` and ``revert``."""

import copy
import functools
import gc
import pickle
from abc import ABC

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

import rnncells
from helpers.support import assert_close, evaluate

NAMES = ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({name: getattr(nn, name)(4, 4) for name in NAMES})
        self.again = self.parts["GRU"]

    def forward(self, x):
        return [part(x) for part in self.parts.values()]


def assert_classes(model, namespace):
    assert [type(part) for part in model.parts.values()] == [getattr(namespace, n) for n in NAMES]
    assert model.again is model.parts["GRU"]


@pytest.mark.filterwarnings("error")
def test_every_layer_and_cell_converts_and_reverts():
    model, args = Model().eval(), (torch.randn(3, 4),)
    model.parts["LSTM"].train()
    expected, params = evaluate(model, args), list(model.parameters())
    for swap, namespace in [(rnncells.convert, rnncells.nn), (rnncells.revert, nn)]:
        assert swap(swap(model)) is model
        assert_classes(model, namespace)
        assert all(a is b for a, b in zip(model.parameters(), params, strict=True))
        assert [name for name in NAMES if model.parts[name].training] == ["LSTM"]
        assert_close(evaluate(model, args), expected)


def test_an_optimizer_goes_on_working():
    models, x = [model := Model(), copy.deepcopy(model)], torch.randn(3, 4)
    optimizers = [torch.optim.Adam(model.parameters(), 0.01) for model in models]
    for step in range(4):
        if step == 2:
            rnncells.convert(models[0])
        for model, optimizer in zip(models, optimizers, strict=True):
            optimizer.zero_grad()
            sum(y.sum() for y in torch.utils._pytree.tree_leaves(model(x))).backward()
            optimizer.step()
    assert_close(models[0].state_dict(), models[1].state_dict())


@pytest.mark.parametrize("name", NAMES)
def test_a_bare_module_gives_a_new_one_with_its_hooks(name):
    theirs, calls = getattr(nn, name)(4, 6), []
    handle = theirs.register_forward_hook(lambda module, *_: calls.append(module))
    theirs.register_load_state_dict_pre_hook(lambda module, *_: calls.append(module))
    ours = rnncells.convert(theirs)
    assert (type(ours), type(theirs)) == (getattr(rnncells.nn, name), getattr(nn, name))
    del theirs
    gc.collect()
    ours.load_state_dict(ours.state_dict())
    ours(torch.randn(3, 4))
    handle.remove()
    ours(torch.randn(3, 4))
    assert calls == [ours, ours]


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.filterwarnings("error")
def test_parametrizations_and_pruning_are_kept(nested):
    layer, x = parametrizations.weight_norm(nn.GRU(4, 6), "weight_hh_l0"), torch.randn(3, 2, 4)
    prune.l1_unstructured(layer, "weight_ih_l0", 0.5)
    model = nn.Sequential(layer) if nested else layer

    def run(model):
        y, _ = model(x)
        return y, torch.autograd.grad(y.sum(), list(model.parameters()))

    expected = run(model)
    for swap, kind in [(rnncells.convert, rnncells.GRU), (rnncells.revert, nn.GRU)]:
        model = swap(model)
        layer = model[0] if nested else model
        assert parametrize.type_before_parametrizations(layer) is kind
        assert_close(run(model), expected)
    parametrize.remove_parametrizations(layer := rnncells.convert(layer), "weight_hh_l0")
    assert type(layer) is rnncells.GRU
    assert_close(layer(x)[0], expected[0])


class Sliced(ABC, nn.RNNBase):
    """Stands between the subclass and torch's layer, as in forecasting libraries."""

    def forward(self, x, hx=None, *, last=2):
        y, state = super().forward(x, hx)
        return y[-last:], state


class Mine(Sliced, nn.LSTM):
    def __init__(self, width):
        super().__init__(4, width)
        self.forget_bias = "not ours"


class MyCell(nn.GRUCell):
    def forward(self, x, h=None):
        return 2 * super().forward(x, h)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("nested", [False, True])
def test_a_subclass_keeps_its_methods_and_gets_the_kernels(nested):
    theirs, args = nn.Sequential(Mine(6)) if nested else Mine(6), (torch.randn(3, 2, 4),)
    expected, model = evaluate(theirs, args), rnncells.convert(copy.deepcopy(theirs))
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        layer = twin[0] if nested else twin
        assert isinstance(layer, Mine) and isinstance(layer, rnncells.LSTM)
        assert_close(evaluate(twin, args), expected)
        assert "cpu" in str(rnncells.explain(twin, *args))
        assert layer(*args, last=1)[0].shape == (1, 2, 6)
    layer.reset_parameters()
    assert type(type(layer)(5)) is type(layer)
    assert type(rnncells.revert(layer)) is Mine
    assert_close(evaluate(rnncells.revert(model), args), expected)


@pytest.mark.filterwarnings("error")
def test_a_parametrized_subclass_of_a_cell():
    cell, x = parametrizations.weight_norm(MyCell(4, 6), "weight_hh"), torch.randn(2, 4)
    expected = cell(x)
    for swap in (rnncells.convert, rnncells.revert):
        cell = swap(cell)
        assert isinstance(cell, rnncells.nn.GRUCell) == (swap is rnncells.convert)
        assert_close(cell(x), expected)
    assert type(parametrize.remove_parametrizations(cell, "weight_hh")) is MyCell


class ByName(nn.GRU):
    def forward(self, x):
        return nn.GRU.forward(self, x)


class Dropping(nn.GRU):
    def forward(self, x):
        self._flat_weights = [w / 2 for w in self.parameters()]
        return super().forward(x)


class Permuting(nn.GRU):
    def permute_hidden(self, hx, permutation):
        return -hx


def with_own_forward(module):
    module.forward = functools.partial(module.forward)
    return module


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("swap", "make", "why"),
    [
        (rnncells.convert, lambda: ByName(4, 6), r"ByName.forward does not call super\(\)"),
        (rnncells.convert, lambda: Dropping(4, 6), "Dropping uses _flat_weights"),
        (rnncells.convert, lambda: Permuting(4, 6), "Permuting overrides permute_hidden"),
        (rnncells.convert, lambda: with_own_forward(nn.GRU(4, 6)), "replaced on the instance"),
        (rnncells.convert, lambda: torch.ao.nn.quantizable.LSTM(4, 6), "torch's quantizer"),
        (rnncells.revert, lambda: with_own_forward(rnncells.GRU(4, 6)), "revert before that"),
        (rnncells.revert, lambda: type("Own", (rnncells.LSTM,), {})(4, 6), "its class, Own"),
    ],
)
def test_what_cannot_be_swapped_is_left_alone_with_a_warning(swap, make, why):
    model = nn.Sequential(make())
    kind = type(model[0])
    with pytest.warns(UserWarning, match=rf"model\.0 is left alone: .*{why}") as caught:
        swap(model)
    assert type(model[0]) is kind
    assert [w.filename for w in caught] == [__file__]


def test_a_converted_module_prints_as_one():
    model = rnncells.convert(nn.Sequential(nn.GRU(4, 6, 2), nn.LSTMCell(4, 6), Mine(6)))
    assert [repr(module) for module in model] == [
        "GRU[rnncells](4, 6, num_layers=2)",
        "LSTMCell[rnncells](4, 6)",
        "Mine[rnncells](4, 6)",
    ]
    assert "rnncells" not in repr(rnncells.revert(model))


class Tagger(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore")
def test_a_reverted_layer_can_be_scripted_and_reads_new_weights():
    ours, x = rnncells.LSTM(4, 6, 2, forget_bias=1.0), torch.randn(3, 2, 4)
    ours._parameters["weight_hh_l1"] = nn.Parameter(torch.randn(24, 6))
    expected = ours(x)
    assert_close(torch.jit.script(rnncells.revert(Tagger(ours)))(x), expected)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_torchscript_module_gets_a_warning():
    scripted = torch.jit.script(Tagger(nn.GRUCell(4, 6)))
    for model, name in [(scripted, "model"), (nn.Sequential(scripted), "model.0.layer")]:
        with pytest.warns(UserWarning, match=f"{name} is left alone: it is a TorchScript") as found:
            rnncells.convert(model)
        assert len(found) == 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: rnncells.GRU(None, 4), r"input size of model\.1"),
        (lambda: rnncells.quantize(rnncells.GRU(4, 4)), "is quantized"),
        (lambda: rnncells.ResidualCell(rnncells.GRU(4, 4)), "base of a ResidualCell"),
    ],
)
def test_what_cannot_be_reverted_changes_nothing(make, message):
    model = nn.ModuleList([rnncells.GRU(4, 4), make()])
    with pytest.raises(ValueError, match=message):
        rnncells.revert(model)
    assert type(model[0]) is rnncells.GRU


def test_the_model_must_be_a_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got list"):
        rnncells.convert([nn.GRU(4, 4)])
