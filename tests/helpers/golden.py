"""Builds the module for a case recorded from MXNet, TensorFlow or Keras."""

import json

import numpy as np

import rnncells
from helpers import paths

DATA = paths.DATA / "golden"
CASES = sorted(path.stem for path in DATA.glob("*.npz"))


class Case:
    def __init__(self, name):
        with np.load(DATA / f"{name}.npz") as file:
            self.arrays = dict(file)
        self.config = json.loads(str(self.arrays["config"]))
        self.framework = self.config["framework"]

    def group(self, prefix):
        return {k.removeprefix(prefix): v for k, v in self.arrays.items() if k.startswith(prefix)}

    def build(self):
        """The module in eval mode, with input sizes left for the load to infer."""
        module = _BUILDERS[self.framework](self.config)
        if self.config.get("driver") == "bidirectional_dynamic_rnn":
            module = rnncells.BidirectionalCell(module, _tf1(self.config))
        return module.eval()

    def load(self, module, weights, forget_bias=None):
        if self.framework == "mxnet":
            rnncells.interop.load_gluon(module, weights)
        elif self.framework == "keras":
            rnncells.interop.load_keras(module, [weights[str(i)] for i in range(len(weights))])
        else:
            recorded = self.config["args"].get("forget_bias", 1.0)
            rnncells.interop.load_tf1(module, weights, recorded if forget_bias is None else 0)
        return module

    def loaded(self):
        return self.load(self.build(), self.group("param."))


def _gluon(config):
    name, args = config["class"], dict(config["args"])
    if name == "SequentialRNNCell":
        return rnncells.SequentialRNNCell(*map(_gluon, args["cells"]))
    args = {key: _gluon(x) if isinstance(x, dict) else x for key, x in args.items()}
    if "input_size" in args:
        args["input_size"] = None
    if args.pop("input_shape", None):
        args["in_channels"] = None
    if name == "ZoneoutCell":
        args["expectation"] = False
    if name in ("RNN", "LSTM"):
        renamed = {"activation": "nonlinearity", "projection_size": "proj_size"}
        args = {renamed.get(key, key): x for key, x in args.items()}
    return getattr(rnncells, name)(**args)


def _tf1(config):
    name, args = config["class"], config["args"]
    if name == "MultiRNNCell":
        return rnncells.SequentialRNNCell(*map(_tf1, args["cells"]))
    if name == "ResidualWrapper":
        return rnncells.ResidualCell(_tf1(args["cell"]))
    if name == "BasicRNNCell":
        return rnncells.RNNCell(None, args["num_units"])
    if name == "GRUCell":
        return rnncells.GRUCell(None, args["num_units"], reset_after=False)
    options = {"peepholes": args.get("use_peepholes", False), "cell_clip": args.get("cell_clip")}
    if "num_proj" not in args:
        return rnncells.LSTMCell(None, args["num_units"], **options)
    options["proj_clip"] = args.get("proj_clip")
    return rnncells.LSTMPCell(None, args["num_units"], args["num_proj"], **options)


def _keras(config):
    name, args = config["class"], config["args"]
    if name == "Bidirectional":
        return rnncells.BidirectionalCell(_keras(args["layer"]), _keras(args["layer"]))
    if name == "ConvLSTM2D":
        gate = args["recurrent_activation"]
        return rnncells.Conv2DLSTMCell(
            None,
            args["filters"],
            args["kernel_size"],
            args["kernel_size"],
            i2h_pad="same" if args["padding"] == "same" else 0,
            recurrent_activation="hard_sigmoid_keras2" if gate == "hard_sigmoid" else gate,
        )
    if name == "GRU":
        return rnncells.GRUCell(None, args["units"], reset_after=args["reset_after"])
    return (rnncells.LSTMCell if name == "LSTM" else rnncells.RNNCell)(None, args["units"])


_BUILDERS = {"mxnet": _gluon, "tf1": _tf1, "keras": _keras}
