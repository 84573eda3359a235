"""Reads checkpoints, alone or in a SavedModel, with TensorFlow's reader. No graph is loaded."""

from __future__ import annotations

import functools
import glob
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from rnncells.interop import keras_config, sources
from rnncells.interop.keras_cells import Variable, cells_among, hard_by_default
from rnncells.interop.saved import Contents, SavedCell, in_model_order
from rnncells.weights.slots import as_tensor

_SUFFIX = re.compile(r"\.(index|meta|data-\d+-of-\d+)$")
# The last bytes of an index, and of a checkpoint in the older format of one file.
_TABLE_MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"

_OPTIMIZERS = re.compile(
    r"""(.*/)?(
        # A slot lies under its variable's name: any under a cell's, a known one under any.
        (\w*kernel(_\d+)?|bias(_\d+)?|Bias|weights|biases|Matrix|[Ww]_\w_diag)/[^/]+
        |.*/(Adam|Adagrad|Adadelta|Ftrl|Momentum|RMSProp|ExponentialMovingAverage)\w*
        |(beta[12]_power|global_step)(_\d+)?  # what tf.train's optimizers keep once
        |(Adam|Nadam|Adagrad|Adadelta|RMSprop|SGD)\w*/[a-z_12]+  # and what Keras's do
    )""",
    re.VERBOSE,
)

OtherCells = Callable[[Sequence[Variable]], list[SavedCell]]


def is_optimizer_state(name: str) -> bool:
    is_role = name.rpartition("/")[2] in ("kernel", "bias", "weights", "biases")
    return not is_role and _OPTIMIZERS.fullmatch(name) is not None


def prefix_of(source: Any) -> Path | None:
    """What TensorFlow calls the checkpoint; None if the source is something else."""
    name = source if sources.is_path(source) else getattr(source, "name", None)
    if not (sources.is_file(source) and sources.is_path(name)):  # h5py's mappings have names too
        return None
    path = Path(name).absolute()  # type: ignore[arg-type]
    is_about_folder = path.name in ("checkpoint", "saved_model.pb", "saved_model.pbtxt")
    if Path(f"{path}.index").is_file():
        return path
    if path.is_dir() or (is_about_folder and path.is_file()):
        return _in_folder(path if path.is_dir() else path.parent)
    if _SUFFIX.search(path.name):
        return path.with_name(_SUFFIX.sub("", path.name))
    return path if path.is_file() and _is_table(path) else None


def _in_folder(folder: Path) -> Path:
    if (folder / "variables" / "variables.index").is_file():
        return folder / "variables" / "variables"
    prefixes = sorted(path.with_suffix("") for path in folder.glob("*.index"))
    if (folder / "checkpoint").is_file():
        # It names the newest by its path on the machine that trained it; only the name is used.
        text = (folder / "checkpoint").read_text(encoding="utf-8", errors="replace")
        if newest := re.match(r'model_checkpoint_path: "(?:.*[/\\])?(.+)"', text):
            path = folder / newest[1]
            prefixes = [path] if path in prefixes or path.is_file() else prefixes
    if len(prefixes) != 1:
        names = ", ".join(path.name for path in prefixes) or "none"
        raise ValueError(f"{folder} must hold a SavedModel or one checkpoint, but it has {names}")
    return prefixes[0]


def _is_table(path: Path) -> bool:
    with open(path, "rb") as file:
        file.seek(max(0, sources.size_of(file) - len(_TABLE_MAGIC)))
        return file.read() == _TABLE_MAGIC


def read(prefix: Path, other_cells: OtherCells = lambda variables: []) -> Contents:
    """The cells of Keras layers, and those that ``other_cells`` finds."""
    index = Path(f"{prefix}.index")
    index = prefix if prefix.is_file() and not index.exists() else index
    if not _is_table(index):
        raise ValueError(f"cannot read {index}: it is damaged, or not a checkpoint")
    tf = sources.library("tensorflow", "tensorflow")
    with sources.reading(str(prefix)):
        checkpoint = _Checkpoint(tf, prefix)
        if _OBJECT_GRAPH not in checkpoint.shapes:
            return of_tf1(str(prefix), checkpoint.named_variables(), other_cells)
        variables = list(checkpoint.object_variables())
        cells = _configured(cells_among(variables), checkpoint, prefix)
        return Contents(str(prefix), other_cells(variables) + cells)


def of_tf1(label: str, variables: Sequence[Variable], other_cells: OtherCells) -> Contents:
    """Such a checkpoint is sorted by name, so only the numbers in the names tell the order."""
    cells = [*other_cells(variables), *map(hard_by_default, cells_among(variables))]
    cells.sort(key=lambda cell: (cell.is_backward, cell.name))
    ordered = in_model_order(cells, [cell.name.split("/") for cell in cells])
    return Contents(label, [cell._replace(is_in_order=False) for cell in ordered])


class _Checkpoint:
    def __init__(self, tf: Any, prefix: Path) -> None:
        self.reader = tf.train.load_checkpoint(str(prefix))
        self.shapes = self.reader.get_variable_to_shape_map()
        self.dtypes = self.reader.get_variable_to_dtype_map()
        parts = prefix.parent.glob(f"{glob.escape(prefix.name)}*")
        self.budget = sources.Budget(sum(path.stat().st_size for path in parts if path.is_file()))
        self.nodes: Sequence[Any] = []  # the objects of a checkpoint of TensorFlow 2
        self.locations: dict[int, str] = {}  # of those that have been visited

    def named_variables(self) -> list[Variable]:
        """Of a checkpoint of TensorFlow 1, whose keys are the variables' names."""
        keys = [key for key in sorted(self.shapes) if self._is_weight(key, key)]
        return [Variable(key, functools.partial(self._tensor, key)) for key in keys]

    def object_variables(self) -> Iterator[Variable]:
        """Of a checkpoint of TensorFlow 2, which has the model's objects and their attributes."""
        from tensorflow.core.protobuf.trackable_object_graph_pb2 import TrackableObjectGraph

        self.budget.claim(_OBJECT_GRAPH, self.shapes[_OBJECT_GRAPH], 32)
        self.nodes = TrackableObjectGraph.FromString(self.reader.get_tensor(_OBJECT_GRAPH)).nodes
        pending = [(0, "")]
        while pending:
            index, location = pending.pop()
            children = {child.local_name: child.node_id for child in self.nodes[index].children}
            is_optimizer = "iter" in children or "_iterations" in children
            if index in self.locations or is_optimizer:
                continue
            self.locations[index] = location[1:]
            for value in self.nodes[index].attributes:
                key, name = value.checkpoint_key, value.full_name or location[1:]
                if self._is_weight(key, name):
                    yield Variable(name, functools.partial(self._tensor, key), location[1:])
            layers_first = sorted(children, key=lambda x: not x.startswith("layer_with_weights"))
            pending += [(children[x], f"{location}/{x}") for x in reversed(layers_first)]

    def locations_in(self, index: int) -> set[str]:
        """Of the variables that an object holds, at any depth."""
        seen, pending = set(), [index]
        while pending:
            if (index := pending.pop()) in self.locations and index not in seen:
                seen.add(index)
                pending += [child.node_id for child in self.nodes[index].children]
        return {self.locations[index] for index in seen if self.nodes[index].attributes}

    def _is_weight(self, key: str, name: str) -> bool:
        is_state = re.fullmatch(r"(.*/)?Variable(_\d+)?", name)  # of a stateful layer
        is_real = key in self.dtypes and self.dtypes[key].is_floating
        return is_real and not is_state and not is_optimizer_state(name)

    def _tensor(self, key: str) -> Tensor:
        self.budget.claim(key, self.shapes[key], self.dtypes[key].size)
        return as_tensor(key, self.reader.get_tensor(key))


def _configured(cells: list[SavedCell], checkpoint: _Checkpoint, prefix: Path) -> list[SavedCell]:
    """Keras 2 puts the configuration of each layer into a SavedModel, even a subclassed one."""
    metadata = prefix.parent.parent / "keras_metadata.pb"
    if prefix.parts[-2:] != ("variables", "variables") or not metadata.is_file():
        return cells
    from tensorflow.python.keras.protobuf.saved_metadata_pb2 import SavedMetadata

    cells, left = list(cells), list(range(len(cells)))
    for node in SavedMetadata.FromString(metadata.read_bytes()).nodes:  # outer ones come first
        found = [(None, entry) for entry in keras_config.entries(json.loads(node.metadata or "{}"))]
        locations = checkpoint.locations_in(node.node_id) if found and left else set()
        inside = [i for i in left if locations.intersection(cells[i].aliases)]
        if not found or len(inside) != len(found):
            continue
        configured = keras_config.with_entries([(None, cells[i]) for i in inside], found, "2")
        if len(inside) == len(cells) and node.node_path == "root":
            return configured
        for i, cell in zip(inside, configured, strict=True):  # a part has only the ends of names
            cells[i] = cell._replace(
                name=cells[i].name, aliases=cells[i].aliases, part=cells[i].part
            )
            left.remove(i)
    return cells
