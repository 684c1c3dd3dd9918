"""The benchmark harness: `gpuep bench`, `profile` and `compare` as functions."""

from gpuep.bench.comparison import Comparison, compare
from gpuep.bench.harness import benchmark
from gpuep.bench.kernels import Profile, ceilings, profile
from gpuep.bench.page import to_html
from gpuep.bench.report import Report, Result, load
from gpuep.bench.verdict import Change, changes

__all__ = [
    "Change",
    "Comparison",
    "Profile",
    "Report",
    "Result",
    "benchmark",
    "ceilings",
    "changes",
    "compare",
    "load",
    "profile",
    "to_html",
]
