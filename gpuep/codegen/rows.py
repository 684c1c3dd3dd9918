"""What the cpu and gpu schedules of reductions share."""

from gpuep.codegen import scalars
from gpuep.ir.dtypes import arithmetic_type, reduction_identity
from gpuep.ir.fuse import Group
from gpuep.ir.graph import Value
from gpuep.ir.indexing import Index
from gpuep.ir.sizes import Shape


class Rows:
    """A group's shape, split into the axes that are kept and those that are reduced."""

    def __init__(self, group: Group, innermost: int | None = None) -> None:
        """`innermost` is an axis to take as the last, for a tensor that is stored in another order than its shape's."""
        assert group.rows is not None
        self.group = group
        self.shape, self.axes = group.rows
        self._order = sorted(range(len(self.shape)), key=lambda axis: axis == innermost)
        self.kept: Shape = tuple(self.shape[axis] for axis in self._order if axis not in self.axes)
        self.reduced: Shape = tuple(self.shape[axis] for axis in self._order if axis in self.axes)
        self.spreads = group.domain == self.shape  # Whether the root has an element for each one of a row.
        # Whether neighbours in memory are in one row, and not in neighbouring rows.
        self.contiguous = [axis for axis in self._order if self.shape[axis] != 1][-1] in self.axes

    def index(self, kept: Index, reduced: Index | None = None) -> Index:
        outer, inner = iter(kept), iter(reduced or (0,) * len(self.axes))
        places = {axis: next(inner if axis in self.axes else outer) for axis in self._order}
        return tuple(places[axis] for axis in range(len(self.shape)))

    def is_read_again(self, reduction: Value) -> bool:
        """Whether a later pass over the row needs what this reduction takes in, at the same index."""
        source = reduction.inputs[0]
        readers = [member for member in self.group.members if source in member.inputs and member is not reduction]
        return bool(readers) and all(member.primitive in ("elementwise", "cast", "reduce") for member in readers)


def identity(reduction: Value) -> str:
    dtype = arithmetic_type(reduction.dtype)
    return scalars.literal(reduction_identity(reduction.attributes["function"], dtype), dtype)


def combine(reduction: Value, total: str, element: str) -> str:
    return f"{total} = {scalars.apply(reduction.attributes['function'], [total, element], reduction.dtype)};"
