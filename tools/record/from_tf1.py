"""TensorFlow 0.12 or 1.15 saves a checkpoint with Adam's slots and each kind of cell."""

import numpy
import tensorflow as tf

from tools.record import X, draw, new_folder, save_outputs

IS_OLDEST = tf.__version__.startswith("0.")
cells = tf.nn.rnn_cell


def run(cell, x):
    return tf.nn.dynamic_rnn(cell, x, dtype=tf.float32)[0]


def run_both(forward, backward, x):
    lengths = tf.constant([X.shape[1]] * len(X))
    sides, _ = tf.nn.bidirectional_dynamic_rnn(forward, backward, x, lengths, dtype=tf.float32)
    return tf.concat(2, sides) if IS_OLDEST else tf.concat(sides, 2)


def stack(kind, count, size=4):
    return cells.MultiRNNCell([kind(size) for _ in range(count)])


def branches(x):
    found = {
        "deep": lambda: run(stack(cells.BasicRNNCell, 11, 1), x),
        "stack": lambda: run(stack(cells.BasicLSTMCell, 2), x),
        "projected": lambda: run(cells.LSTMCell(4, use_peepholes=True, num_proj=2), x),
        "two_stacks": lambda: run_both(stack(cells.GRUCell, 2), stack(cells.GRUCell, 2), x),
    }
    if IS_OLDEST:
        return found
    rnn, cudnn = tf.contrib.rnn, tf.contrib.cudnn_rnn
    levels = [[cells.LSTMCell(4), cells.LSTMCell(4)] for _ in range(2)]
    return {
        **found,
        "levels": lambda: rnn.stack_bidirectional_dynamic_rnn(*levels, x, dtype=tf.float32)[0],
        "block_lstm": lambda: run(rnn.LSTMBlockCell(4), x),
        "block_gru": lambda: run(rnn.GRUBlockCellV2(4), x),
        "old_block_gru": lambda: run(rnn.GRUBlockCell(4), x),
        "cudnn_lstm": lambda: run(cudnn.CudnnCompatibleLSTMCell(4), x),
        "cudnn_gru": lambda: run(cudnn.CudnnCompatibleGRUCell(4), x),
        "renamed": lambda: run(cells.LSTMCell(4, name="memory"), x),
        "normed": lambda: run(rnn.LayerNormBasicLSTMCell(4), x),
        "keras": lambda: tf.keras.layers.GRU(4, return_sequences=True)(x),
        "dense": lambda: tf.layers.dense(x, 4),
    }


def main(folder):
    outputs = {}
    for name, build in branches(tf.constant(X)).items():
        with tf.variable_scope(name):
            outputs[name] = build()
    weights = tf.trainable_variables()
    tf.train.AdamOptimizer().minimize(tf.reduce_sum(outputs["stack"]))
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        session.run([weight.assign(draw(*weight.get_shape().as_list())) for weight in weights])
        save_outputs(folder, session.run(outputs))
        variables = session.run({variable.name: variable for variable in tf.global_variables()})
        numpy.savez_compressed(str(folder / "variables.npz"), **variables)
        saver = tf.train.Saver(write_version=1 if IS_OLDEST else 2)
        saver.save(session, str(folder / "model.ckpt"), 7, write_meta_graph=False)
    state = folder / "checkpoint"
    state.write_text(state.read_text().replace(str(folder), "/trained/elsewhere"))


if __name__ == "__main__":
    main(new_folder("tf0" if IS_OLDEST else "tf1"))
