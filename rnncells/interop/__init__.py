"""Loads weights from MXNet's Gluon, TensorFlow 1 and Keras, none of which has to be installed."""

from rnncells.interop import onnx as onnx  # importing it registers its nodes
from rnncells.interop.gluon import load_gluon
from rnncells.interop.keras import load_keras
from rnncells.interop.tf1 import load_tf1

__all__ = ["load_gluon", "load_keras", "load_tf1"]
