"""MXNet 1.9 saves a whole model from Gluon, in both of its ways, and one from the symbol API."""

import mxnet as mx
from mxnet.gluon import HybridBlock, nn, rnn

from tools.record import X, draw, new_folder, save_outputs


class Model(HybridBlock):
    def __init__(self):
        super().__init__(prefix="model_")
        with self.name_scope():
            self.encoder = rnn.LSTM(4, 2, "NTC", bidirectional=True, prefix="encoder_")
            self.decoder = rnn.GRU(4, layout="NTC", prefix="decoder_")
            self.cells = rnn.HybridSequentialRNNCell(prefix="cells_")
            with self.cells.name_scope():
                self.cells.add(rnn.LSTMCell(4))
                self.cells.add(rnn.DropoutCell(0.5))
                self.cells.add(rnn.GRUCell(2))
            self.dense = nn.Dense(2)

    def hybrid_forward(self, F, x):
        cells, _ = self.cells.unroll(X.shape[1], x, self.start(F), merge_outputs=True)
        return self.encoder(x), self.decoder(x), cells, self.dense(x)

    def start(self, F):
        return self.cells.begin_state(batch_size=len(X), func=F.zeros)


def record_gluon(folder):
    model, x = Model(), mx.nd.array(X)
    model.initialize(mx.init.Uniform())
    model(x)
    for param in model.collect_params().values():
        param.set_data(mx.nd.array(draw(*param.shape)))
    model.hybridize()
    outputs = [y.asnumpy() for y in model(x)]
    save_outputs(folder, dict(zip(["encoder", "decoder", "cells"], outputs)))
    model.save_parameters(str(folder / "model.params"))
    model.export(str(folder / "exported"))
    (folder / "exported-symbol.json").unlink()


def record_symbols(folder):
    """A fused cell for each level, saved as flat vectors and gate by gate."""
    levels = [mx.rnn.FusedRNNCell(4, mode="gru", prefix=f"gru_l{i}_") for i in range(2)]
    y = mx.sym.Variable("x")
    for level in levels:
        y, _ = level.unroll(X.shape[1], y, merge_outputs=True)
    shapes = dict(zip(y.list_arguments(), y.infer_shape(x=X.shape)[0]))
    params = {name: mx.nd.array(draw(*shape)) for name, shape in shapes.items() if name != "x"}
    (output,) = y.eval(x=mx.nd.array(X), **params)
    save_outputs(folder, {"stack": output.asnumpy()})
    mx.model.save_checkpoint(str(folder / "flat"), 0, None, params, {})
    mx.rnn.save_rnn_checkpoint(levels, str(folder / "gates"), 0, None, params, {})


if __name__ == "__main__":
    record_gluon(new_folder("gluon"))
    record_symbols(new_folder("symbols"))
