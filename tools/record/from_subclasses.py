"""TensorFlow 2 with Keras 2 saves models whose layers are attributes, or are used twice."""

import shutil

import keras
import tensorflow as tf
from keras import layers

from tools.record import X, new_folder, save_outputs
from tools.record.from_keras import ALL, randomize

HARD = {"recurrent_activation": "hard_sigmoid", **ALL}


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.lower = layers.LSTM(3, **HARD)
        self.above = [layers.Bidirectional(layers.GRU(2, activation="softsign", **ALL))]

    def call(self, x):
        return self.above[0](self.lower(x))


def sequential(*members, name=None):
    return keras.Sequential([layers.Input(X.shape[1:]), *members], name=name)


def main(folder):
    subclassed, twice = Subclassed(), layers.LSTM(3, **HARD)
    x = layers.Input(X.shape[1:])
    shared = keras.Model(x, [sequential(twice, name=name)(x) for name in ("one", "two")])
    parts = sequential(layers.LSTM(3, **ALL), layers.LSTM(3, **ALL))
    subclassed(X)
    for model in (subclassed, shared, parts):
        randomize(model)
    save_outputs(folder, {"subclassed": subclassed(X), "shared": shared(X)[0], "parts": parts(X)})
    shared.save(str(folder / "shared.keras"))
    encoder, decoder = parts.layers
    tf.train.Checkpoint(encoder=encoder, decoder=decoder).write(str(folder / "parts"))
    subclassed.save(str(folder / "saved_model"), save_traces=False)
    (folder / "saved_model" / "saved_model.pb").unlink()  # large, and no loader reads it
    shutil.rmtree(str(folder / "saved_model" / "assets"))


if __name__ == "__main__":
    main(new_folder("keras2_15_subclassed"))
