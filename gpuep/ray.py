"""Batch inference with Ray Data. Needs the extra `ray`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpuep.errors import InvalidRequest
from gpuep.runtime.options import Providers, SessionOptions
from gpuep.runtime.session import InferenceSession

Batch = Mapping[str, Any]


class Predictor:
    """A class for `Dataset.map_batches`. Each actor builds its own InferenceSession, on the GPU that Ray shows it."""

    def __init__(
        self,
        model: str | os.PathLike[str] | bytes,
        sess_options: SessionOptions | None = None,
        providers: Providers | None = None,
        output_names: Sequence[str] | None = None,
        prepare: Callable[[Batch], Batch] | None = None,
        finish: Callable[[Batch, Batch], Batch] | None = None,
    ) -> None:
        """`prepare(batch)` gives the feed, and `finish(outputs, feed)` the new columns."""
        self.session = InferenceSession(model, sess_options, providers)
        self._inputs = {signature.name for signature in self.session.get_inputs()}
        self._outputs = list(output_names or (signature.name for signature in self.session.get_outputs()))
        self._prepare, self._finish = prepare, finish

    def __call__(self, batch: Batch) -> dict[str, Any]:
        """The columns that the model does not read, and one more for each output."""
        feed = self._prepare(batch) if self._prepare else {name: batch[name] for name in self._inputs & batch.keys()}
        outputs = dict(zip(self._outputs, self.session.run(self._outputs, feed), strict=True))
        columns = self._finish(outputs, feed) if self._finish else outputs
        rows = len(next(iter(batch.values())))
        for name, column in columns.items():
            if not getattr(column, "ndim", 1) or len(column) != rows:
                raise InvalidRequest(
                    f"Output {name!r} does not have one entry for each of the {rows} rows. "
                    "Leave it out with output_names, or reshape it in finish."
                )
        return {name: column for name, column in batch.items() if name not in self._inputs} | dict(columns)


def predict(
    dataset: Any, model: str | os.PathLike[str] | bytes, *, batch_size: int = 256, cpu_actors: int = 0, **settings: Any
) -> Any:
    """The dataset with the model's outputs, from one actor on each GPU of the cluster. `settings` go to Predictor.

    With `cpu_actors`, that many actors run with no GPU instead.
    """
    import ray

    actors = cpu_actors or int(ray.cluster_resources().get("GPU", 0))
    if actors < 1:
        raise InvalidRequest("The Ray cluster has no GPU. To run on its CPUs, pass cpu_actors.")
    return dataset.map_batches(
        Predictor,
        fn_constructor_args=(os.path.abspath(model) if isinstance(model, str | os.PathLike) else model,),
        fn_constructor_kwargs=settings,
        batch_size=batch_size,
        batch_format="numpy",
        compute=ray.data.ActorPoolStrategy(size=actors),
        **({"num_cpus": 1} if cpu_actors else {"num_gpus": 1}),
    )
