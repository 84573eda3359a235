"""Keras 1, 2 or 3 saves one model with a branch for each kind of layer, in each of its formats."""

import shutil

import keras
import numpy
import tensorflow as tf
from keras import layers

from tools.record import FRAMES, X, draw, new_folder, save_outputs

VERSION = tuple(int(number) for number in keras.__version__.split(".")[:2])
ALL = {"return_sequences": True}


def branches():
    """Layers that each take ``X``."""
    gate = "inner_activation" if VERSION < (2, 0) else "recurrent_activation"
    frozen = layers.LSTM(3, activation="softsign", trainable=False, name="lower", **ALL)
    first = layers.InputLayer(X.shape[1:])
    found = [
        layers.LSTM(4, name="plain_lstm", **ALL),
        layers.GRU(4, name="plain_gru", **ALL),
        layers.SimpleRNN(4, activation="relu", name="elman", **ALL),
        layers.LSTM(4, name="hard", **{gate: "hard_sigmoid"}, **ALL),
        layers.LSTM(4, go_backwards=True, name="back", **ALL),
        layers.Bidirectional(layers.GRU(4, **ALL), name="both"),
        keras.models.Sequential([first, frozen, layers.LSTM(3, name="upper", **ALL)], name="inner"),
    ]
    if VERSION < (2, 0):
        return [*found, layers.LSTM(4, consume_less="gpu", name="joined", **ALL)]
    return [
        *found,
        layers.GRU(4, reset_after=False, use_bias=False, name="bare", **ALL),
        layers.RNN([layers.LSTMCell(4), layers.GRUCell(2)], name="cells", **ALL),
    ]


def whole_model():
    """The model and the names of its outputs."""
    x, frames = layers.Input(X.shape[1:]), layers.Input(FRAMES.shape[1:])
    outputs = {layer.name: layer(x) for layer in branches()}
    timed = layers.TimeDistributed(layers.LSTM(4, **ALL), name="timed")
    outputs["timed"] = layers.Reshape((5, 4))(timed(layers.Reshape((1, 5, 3))(x)))
    outputs["dense"] = layers.Dense(4)(outputs["plain_lstm"])
    if VERSION < (2, 0):
        conv = layers.ConvLSTM2D(2, 3, 3, border_mode="same", name="conv", **ALL)
    else:
        conv = layers.ConvLSTM2D(2, 3, padding="same", name="conv", **ALL)
    outputs["conv"] = conv(frames)
    return keras.models.Model([x, frames], list(outputs.values())), list(outputs)


def randomize(model):
    model.set_weights([draw(*weight.shape) for weight in model.get_weights()])


def record_whole_model(folder):
    model, names = whole_model()
    randomize(model)
    outputs = dict(zip(names, model.predict([X, FRAMES])))
    save_outputs(folder, outputs)
    model.save(str(folder / "model.h5"))
    if VERSION < (2, 13):
        model.save_weights(str(folder / "weights.hdf5"))
        return
    model.save(str(folder / "model.keras"))
    model.save_weights(str(folder / "model.weights.h5"))
    if VERSION < (3, 0):
        model.save_weights(str(folder / "model.ckpt"))
        model.save(str(folder / "saved_model"))
    else:
        model.export(str(folder / "saved_model"))
    (folder / "saved_model" / "saved_model.pb").unlink()  # megabytes that no loader reads
    shutil.rmtree(str(folder / "saved_model" / "assets"))


def record_trained_stack(folder):
    """An order of layers that their names do not give away, and an optimizer's slots."""
    stack = [
        layers.LSTM(3, **ALL),
        layers.Bidirectional(layers.GRU(2, **ALL)),
        layers.GRU(3, **ALL),
    ]
    model = keras.Sequential([layers.Input(X.shape[1:]), *stack, layers.LSTM(3, **ALL)])
    randomize(model)
    model.compile("adam", "mse")
    model.train_on_batch(X, X)
    save_outputs(folder, {"stack": model.predict(X)})
    model.save_weights(str(folder / "model.weights.h5"))
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(folder / "trained"))


def record_bfloat16(folder):
    """The outputs are those of the same weights in float32."""
    options = {"recurrent_initializer": "zeros", **ALL}  # the default one fails in bfloat16
    narrow, wide = (
        keras.Sequential([layers.Input(X.shape[1:]), layers.LSTM(4, dtype=dtype, **options)])
        for dtype in ("bfloat16", "float32")
    )
    randomize(narrow)
    narrow.save_weights(str(folder / "model.weights.h5"))
    wide.set_weights([numpy.float32(weight) for weight in narrow.get_weights()])
    save_outputs(folder, {"lstm": wide.predict(X)})


def record_cudnn(folder):
    """These layers need a GPU to run, so Keras converts the file to its ordinary layers."""

    def model_of(lstm, gru):
        x = layers.Input(X.shape[1:])
        both = layers.Bidirectional(lstm(4, **ALL), name="both")
        return keras.Model(x, [both(x), gru(4, name="gru", **ALL)(x)])

    # So that TensorFlow does not look for the kernels of operations that never run.
    config = tf.ConfigProto(graph_options=tf.GraphOptions(place_pruned_graph=True))
    keras.backend.set_session(tf.Session(config=config))
    saved = model_of(layers.CuDNNLSTM, layers.CuDNNGRU)
    randomize(saved)
    saved.save(str(folder / "model.h5"))
    saved.save_weights(str(folder / "weights.hdf5"))
    gate = {"recurrent_activation": "sigmoid"}
    model = model_of(
        lambda *args, **named: layers.LSTM(*args, **gate, **named),
        lambda *args, **named: layers.GRU(*args, reset_after=True, **gate, **named),
    )
    model.load_weights(str(folder / "weights.hdf5"))
    save_outputs(folder, dict(zip(["both", "gru"], model.predict(X))))


if __name__ == "__main__":
    stem = "keras{}_{}".format(*VERSION) if VERSION[0] == 2 else f"keras{VERSION[0]}"
    record_whole_model(new_folder(stem))
    if VERSION == (2, 2):
        record_cudnn(new_folder(stem + "_cudnn"))
    if VERSION >= (2, 13):
        record_trained_stack(new_folder(stem + "_stack"))
    if VERSION >= (3, 0):
        record_bfloat16(new_folder(stem + "_bfloat16"))
