"""The passes that every back end runs, in order."""

from gpuep.ir.graph import Graph


def optimize(graph: Graph, precision: str) -> Graph:
    return graph
