"""Fast recurrent layers and cells for PyTorch."""

from rnncells import interop, nn, testing
from rnncells.cells.base import Cell, Recurrent
from rnncells.cells.containers import BidirectionalCell, SequentialRNNCell
from rnncells.cells.conv import (
    Conv1DGRUCell,
    Conv1DLSTMCell,
    Conv1DRNNCell,
    Conv2DGRUCell,
    Conv2DLSTMCell,
    Conv2DRNNCell,
    Conv3DGRUCell,
    Conv3DLSTMCell,
    Conv3DRNNCell,
)
from rnncells.cells.dense import GRUCell, LSTMCell, LSTMPCell, RNNCell
from rnncells.cells.dropout import DropoutCell, DropoutWrapper, VariationalDropoutCell
from rnncells.cells.gated import LSTMState
from rnncells.cells.wrappers import DeviceCell, ResidualCell, StateHistoryCell
from rnncells.cells.zoneout import ZoneoutCell
from rnncells.inspection import explain
from rnncells.loops.raw import raw_rnn
from rnncells.loops.scan import scan
from rnncells.loops.sequences import sequence_last, sequence_mask, sequence_reverse
from rnncells.loops.stateful import Stateful
from rnncells.nn import GRU, LSTM, RNN
from rnncells.nn.conversion import convert, revert
from rnncells.nn.gnmt import GNMTEncoder
from rnncells.runtime.setting import use_backend
from rnncells.version import __version__ as __version__
from rnncells.weights.flat import flatten_rnn_params, load_rnn_params, split_rnn_params
from rnncells.weights.fusing import fuse
from rnncells.weights.quantization import quantize

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BidirectionalCell",
    "Cell",
    "Conv1DGRUCell",
    "Conv1DLSTMCell",
    "Conv1DRNNCell",
    "Conv2DGRUCell",
    "Conv2DLSTMCell",
    "Conv2DRNNCell",
    "Conv3DGRUCell",
    "Conv3DLSTMCell",
    "Conv3DRNNCell",
    "DeviceCell",
    "DropoutCell",
    "DropoutWrapper",
    "GNMTEncoder",
    "GRUCell",
    "LSTMCell",
    "LSTMPCell",
    "LSTMState",
    "RNNCell",
    "Recurrent",
    "ResidualCell",
    "SequentialRNNCell",
    "StateHistoryCell",
    "Stateful",
    "VariationalDropoutCell",
    "ZoneoutCell",
    "convert",
    "explain",
    "flatten_rnn_params",
    "fuse",
    "interop",
    "load_rnn_params",
    "nn",
    "quantize",
    "raw_rnn",
    "revert",
    "scan",
    "sequence_last",
    "sequence_mask",
    "sequence_reverse",
    "split_rnn_params",
    "testing",
    "use_backend",
]
