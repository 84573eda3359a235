"""From a step written in PyTorch to a graph."""
