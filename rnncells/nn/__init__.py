"""Drop-in replacements for the recurrent modules of ``torch.nn``."""

from rnncells.nn.cells import GRUCell, LSTMCell, RNNCell
from rnncells.nn.layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUCell", "LSTMCell", "RNNCell"]
