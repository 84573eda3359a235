"""From a graph to the programs that back ends run, forward and backward."""
