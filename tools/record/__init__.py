"""Has other frameworks save small models with their outputs, into ``tests/data/saved``.

Each script runs in its framework's own environment, some of them on Python 3.6.
"""

import shutil
from pathlib import Path

import numpy

SAVED = Path(__file__).parents[2] / "tests" / "data" / "saved"
RANDOM = numpy.random.RandomState(0)


def draw(*shape):
    return RANDOM.uniform(-1, 1, shape).astype("float32")


X = 2 * draw(2, 5, 3)  # batch, time, features
FRAMES = draw(2, 3, 4, 4, 2)  # batch, time, height, width, channels


def new_folder(name):
    folder = SAVED / name
    shutil.rmtree(str(folder), ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def save_outputs(folder, outputs):
    """The batch-first output of each branch of the model, and the inputs."""
    numpy.savez_compressed(str(folder / "outputs.npz"), x=X, frames=FRAMES, **outputs)
