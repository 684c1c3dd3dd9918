"""Cuts a stage's tasks into parts that one provider runs at a stretch, in an order with no cycle."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

from gpuep import errors
from gpuep.model.lower import Lowering, Task, is_free
from gpuep.model.placement import Place, blame
from gpuep.ops.registry import GLUE

Item = TypeVar("Item")
Part = list[Task]  # One plan, one claimed group, one kernel or one steered node.


def needed_tasks(tasks: Sequence[Task], wanted: Collection[str]) -> list[Task]:
    missing, kept = set(wanted), []
    for task in reversed(tasks):
        if any(name in missing and not is_free(result) for name, result in task.results.items()):
            kept.append(task)
            missing.update(task.inputs)
    return kept[::-1]


def offer_groups(lowering: Lowering, tasks: Sequence[Task]) -> None:
    """Let the providers that claim groups choose from what no earlier provider runs."""
    count = 0
    for rank in lowering.placer.claimants:
        provider = lowering.placer.providers[rank]
        offered = {
            lowering.describe(task.node, task.results): task
            for task in tasks
            if (task.place.rank > rank or (task.place.rank == rank and task.is_primitive))
            and not (task.steered or task.is_question or task.node.domain == GLUE)
        }
        with blame(provider, "get_capability"):
            groups = [list(group) for group in provider.get_capability(list(offered))]
        for group in groups:
            count += 1
            for node in group:
                if (task := offered.pop(node, None)) is None:
                    raise errors.EPFail(f"{provider.name} claims a node twice, or one that it was not offered.")
                task.place = Place(rank, task.place.refusals[:rank], group=count)


def partition(tasks: Sequence[Task]) -> list[Part]:
    if all(task.is_primitive and task.place.rank == tasks[0].place.rank for task in tasks):
        return [list(tasks)] if tasks else []
    producers = {name: task for task in tasks for name, result in task.results.items() if not is_free(result)}
    needs = {task: [producers[name] for name in task.inputs if name in producers] for task in tasks}
    units = _units(tasks, needs)
    order = list(TopologicalSorter(_contract(needs, units)).static_order())
    members: dict[Hashable, Part] = {unit: [] for unit in order}
    for task in tasks:
        members[units[task]].append(task)
    # The primitives of one provider join into a plan for as long as nothing else has to run between them.
    labels = {unit: ("plan", part[0].place.rank) if part[0].is_primitive else unit for unit, part in members.items()}
    levels = _levels(order, _contract(needs, units), labels)
    parts: dict[tuple[int, Hashable], Part] = {}
    for unit in sorted(order, key=levels.__getitem__):
        parts.setdefault((levels[unit], labels[unit]), []).extend(members[unit])
    return list(parts.values())


def _units(tasks: Sequence[Task], needs: Mapping[Task, list[Task]]) -> dict[Task, Hashable]:
    """What each task cannot be parted from: its group, or as much of it as leaves no cycle."""
    units: dict[Task, Hashable] = {task: task.place.group or task for task in tasks}
    levels = _levels(tasks, needs, units)
    while True:
        try:
            TopologicalSorter(_contract(needs, units)).prepare()
            return units
        except CycleError as error:
            group = next(unit for unit in error.args[1] if isinstance(unit, int))
            units |= {task: (group, levels[task]) for task in tasks if task.place.group == group}


def _contract(needs: Mapping[Task, list[Task]], units: Mapping[Task, Hashable]) -> dict[Hashable, list[Hashable]]:
    contracted: dict[Hashable, list[Hashable]] = {}
    for task, needed in needs.items():
        contracted.setdefault(units[task], []).extend(units[each] for each in needed if units[each] != units[task])
    return contracted


def _levels(
    order: Sequence[Item], needs: Mapping[Item, list[Item]], labels: Mapping[Item, Hashable]
) -> dict[Item, int]:
    """For each item, the most changes of label on any path to it. Merging items equal in both makes no cycle."""
    levels: dict[Item, int] = {}
    for item in order:
        levels[item] = max((levels[each] + (labels[each] != labels[item]) for each in needs[item]), default=0)
    return levels
