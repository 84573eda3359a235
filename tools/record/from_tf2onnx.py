"""tf2onnx converts a Keras 2 model; the outputs are Keras's."""

import keras
import tensorflow as tf
import tf2onnx
from keras import layers

from tools.record import X, new_folder, save_outputs
from tools.record.from_keras import ALL, randomize

if __name__ == "__main__":
    stack = [
        layers.Input(X.shape[1:]),
        layers.LSTM(4, **ALL),
        layers.Bidirectional(layers.GRU(2, **ALL)),
        layers.LSTM(4, activation="relu", use_bias=False, **ALL),
        layers.Bidirectional(layers.LSTM(3, **ALL)),
        layers.GRU(4, **ALL),
    ]
    model, folder = keras.Sequential(stack), new_folder("tf2onnx")
    randomize(model)
    save_outputs(folder, {"stack": model.predict(X)})
    signature = [tf.TensorSpec((None, None, X.shape[2]))]
    tf2onnx.convert.from_keras(model, signature, output_path=str(folder / "model.onnx"))
