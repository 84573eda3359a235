"""What a Keras model's JSON configuration says about its recurrent cells. It is only data here."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rnncells.interop import activations
from rnncells.interop.activations import Recorded
from rnncells.interop.saved import SavedCell

_CELL_OPTIONS = {"recurrent_activation", "recurrent_initializer", "inner_init"}
_SAME_NAMES = ("tanh", "relu", "sigmoid", "softsign", "softplus", "elu", "selu", "swish", "gelu")
_FORMULAS: dict[str, tuple[Any, ...]] = {
    "linear": ("linear",),
    "exponential": ("exponential",),
    "softmax": ("softmax",),
    "mish": ("mish",),
    "hard_swish": ("hard_swish",),
    "hard_silu": ("hard_swish",),
    "leaky_relu": ("leaky_relu", 0.2),
    "relu6": ("clamp", 0, 6),
    "hard_tanh": ("clamp", -1, 1),
}


class Entry(NamedTuple):
    """A cell in the configuration, or a layer on the way to one."""

    names: tuple[str, ...] = ()  # of the layers around it, outermost first
    classes: tuple[str, ...] = ()  # the attributes and classes on the way, as in a .keras file
    config: dict[str, Any] = {}  # noqa: RUF012
    is_backward: bool = False
    is_frozen: bool = False
    runs_in_reverse: bool = False
    merge_mode: str | None = None


def entries(model: Any) -> list[Entry]:
    """The model's cells in its order."""
    return list(_in_layer(model, Entry(), is_named=False))


def with_entries(
    cells: Sequence[tuple[Any, SavedCell]],
    found: Sequence[tuple[Any, Entry]],
    version: str,
    frozen_last: bool = False,
) -> list[SavedCell]:
    """Configures the cells. Each comes with a key, and the entries with that key are in its order.

    Args:
        frozen_last: among cells with one key, those that were not trainable were saved last.
    """
    matched: dict[int, int] = {}
    for key in {key for key, _ in cells}:
        ours = [i for i, (own, _) in enumerate(cells) if own == key]
        theirs = [j for j, (own, _) in enumerate(found) if own == key]
        if len(ours) < len(theirs):  # a layer that two models share is saved only once
            theirs = [j for j in theirs if not any(_is_same(found[j][1], x) for _, x in found[:j])]
        if len(ours) == len(theirs):
            theirs.sort(key=lambda j: frozen_last and found[j][1].is_frozen)
            matched |= zip(ours, theirs, strict=True)
    # If the counts differ, one of the author's own classes holds cells too.
    names = {"/".join(entry.names): j for j, (_, entry) in enumerate(found)}
    matched = {i: names[x.name] for i, (_, x) in enumerate(cells) if x.name in names} | matched
    order = list(range(len(cells)))
    if len(matched) == len(cells):
        order.sort(key=lambda i: matched[i])
    return [
        _configured(cells[i][1], found[matched[i]][1], version) if i in matched else cells[i][1]
        for i in order
    ]


def _is_same(a: Entry, b: Entry) -> bool:
    return (a.names[-1:], a.config) == (b.names[-1:], b.config)


def _in_layer(layer: Any, outer: Entry, is_named: bool = True) -> Iterator[Entry]:
    config = layer.get("config", {})
    config = {"layers": config} if isinstance(config, list) else config  # an early Sequential
    name = layer.get("name") or config.get("name") or ""
    here = outer._replace(
        names=(*outer.names, name) if is_named else outer.names,
        is_frozen=outer.is_frozen or config.get("trainable") is False,
        runs_in_reverse=outer.runs_in_reverse or bool(config.get("go_backwards")),
    )
    if layer.get("class_name") in ("SimpleRNN", "GRU", "LSTM") or config.keys() & _CELL_OPTIONS:
        yield here._replace(config=config)
    elif "merge_mode" in config and "layer" in config:
        yield from _in_bidirectional(config, here)
    else:
        for key in ("layer", "cell", "layers", "cells"):
            members = config.get(key)
            for member in members if isinstance(members, list) else [members]:
                if isinstance(member, dict):
                    step = member.get("class_name", "") if isinstance(members, list) else key
                    inner = here._replace(classes=(*here.classes, step))
                    yield from _in_layer(member, inner, is_named=key.startswith("layer"))


def _in_bidirectional(config: dict[str, Any], outer: Entry) -> Iterator[Entry]:
    for side in ("forward", "backward"):
        layer = config.get(f"{side}_layer") or config["layer"]
        name = f"{side}_{layer['config'].get('name', 'layer').removeprefix(f'{side}_')}"
        half = outer._replace(names=(*outer.names, name), classes=(*outer.classes, f"{side}_layer"))
        is_swapped = bool(config["layer"]["config"].get("go_backwards"))
        for entry in _in_layer(layer, half, is_named=False):
            yield entry._replace(
                is_backward=side == "backward",
                runs_in_reverse=False,
                merge_mode="reversed" if is_swapped else config["merge_mode"],
            )


def _configured(cell: SavedCell, entry: Entry, version: str) -> SavedCell:
    """The cell with its name, direction and options from the configuration."""
    config = entry.config
    cell = cell._replace(
        name="/".join(entry.names) or cell.name,
        aliases=(),
        part="",
        is_in_order=True,
        is_backward=entry.is_backward,
        runs_in_reverse=entry.runs_in_reverse,
        reversed_output=entry.runs_in_reverse,
        warning=_warning(entry.merge_mode),
        defaults={},
    )
    if cell.obstacle or (obstacle := _obstacle(cell, config)):
        return cell._replace(obstacle=cell.obstacle or obstacle)
    options = dict(cell.options)
    keys = {"activation": "activation"}
    if cell.gates() > 1:
        keys |= dict.fromkeys(("recurrent_activation", "inner_activation"), "recurrent_activation")
    options |= {
        ours: _activation(config[key], version) for key, ours in keys.items() if key in config
    }
    if cell.gates() == 3:
        options.setdefault("reset_after", bool(config.get("reset_after")))
    if rank := cell.weights["h2h_weight"].dim() - 2:
        is_same = config.get("padding", config.get("border_mode")) == "same"
        options["i2h_pad"] = "same" if is_same else (0,) * rank
        options["i2h_dilate"] = _sizes(config.get("dilation_rate", (1,) * rank))
        options["h2h_dilate"] = (1,) * rank
    return cell._replace(options=options)


def _warning(merge_mode: str | None) -> str:
    if merge_mode in (None, "concat"):
        return ""
    if merge_mode == "reversed":
        return "is in a Bidirectional with go_backwards=True; reverse the module's input"
    return f"is merged by {merge_mode!r}; the module gives both halves side by side, so merge them"


def _obstacle(cell: SavedCell, config: dict[str, Any]) -> str:
    size = next((config[k] for k in ("units", "output_dim", "filters") if k in config), None)
    if size not in (None, cell.hidden_size()):
        return f"its configuration gives {size} units and its weights {cell.hidden_size()}"
    if config.get("use_bias") and "i2h_bias" not in cell.weights:
        return "bias is missing"
    if any(stride != 1 for stride in _sizes(config.get("strides", config.get("subsample", ())))):
        return "it has strides, and convolutional cells have none"
    return ""


def _sizes(value: Any) -> tuple[int, ...]:
    """Keras wraps a tuple in one or two dicts, depending on the format."""
    while isinstance(value, dict):
        value = next(value[key] for key in ("items", "config", "value") if key in value)
    return tuple(value)


def _activation(value: Any, version: str) -> Recorded:
    if isinstance(value, dict):  # a serialized function, or a layer
        inner = value.get("config")
        is_keras = str(value.get("module")).startswith(("keras", "tensorflow"))
        if not (isinstance(inner, str) and is_keras):
            return activations.unknown(inner if isinstance(inner, str) else value["class_name"])
        value = inner
    name = {None: "linear", "silu": "swish"}.get(value, value)
    if name == "hard_sigmoid":
        is_old = version.partition(".")[0] in ("1", "2")
        return activations.named("hard_sigmoid_keras2" if is_old else "hard_sigmoid_keras3")
    if name in _SAME_NAMES:
        return activations.named(name)
    return activations.formula(*_FORMULAS[name]) if name in _FORMULAS else activations.unknown(name)
