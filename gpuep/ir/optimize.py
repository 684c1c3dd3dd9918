"""The passes that every back end runs, in order."""

from gpuep import debug
from gpuep.ir.graph import Graph
from gpuep.ir.passes.affine import fold_affine
from gpuep.ir.passes.attention import find_attention
from gpuep.ir.passes.gelu import find_gelu
from gpuep.ir.passes.layout import keep_channels_last
from gpuep.ir.passes.log_softmax import find_log_softmax
from gpuep.ir.passes.masks import drop_certain_comparison
from gpuep.ir.passes.merge import merge_matmuls
from gpuep.ir.passes.norms import find_norm
from gpuep.ir.passes.padding import fold_padding
from gpuep.ir.passes.powers import expand_power
from gpuep.ir.passes.precision import lower_precision
from gpuep.ir.passes.slices import pick_part
from gpuep.ir.passes.softmax import find_softmax
from gpuep.ir.rewrite import rewrite


def optimize(graph: Graph, precision: str) -> Graph:
    if debug.enabled("verbatim"):
        return lower_precision(graph, precision)
    with debug.timed("rewriting"):
        graph = rewrite(graph, expand_power, fold_padding, drop_certain_comparison, find_softmax, find_log_softmax)
        graph = rewrite(graph, find_attention, find_norm, find_gelu, pick_part)
        graph = rewrite(keep_channels_last(graph), fold_affine)
        return lower_precision(merge_matmuls(graph), precision)
