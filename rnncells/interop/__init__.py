"""Loads weights that Keras, TensorFlow, MXNet's Gluon and ONNX exporters have saved."""

from rnncells.interop import onnx as onnx  # importing it registers its nodes
from rnncells.interop.gluon import load_gluon
from rnncells.interop.keras import load_keras
from rnncells.interop.onnx_loading import load_onnx
from rnncells.interop.tf1 import load_tf1

__all__ = ["load_gluon", "load_keras", "load_onnx", "load_tf1"]
