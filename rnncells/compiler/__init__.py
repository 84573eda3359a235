"""From a step written in PyTorch to the programs that back ends run.

``tracing`` turns a step into a ``Graph``; ``planning`` turns a graph into ``Program`` objects for
the forward and the backward loop. Nothing here knows a back end or a particular cell.
"""
