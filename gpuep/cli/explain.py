"""gpuep explain"""

from collections import Counter

from gpuep.bench.tables import abridged
from gpuep.cli import model as shared
from gpuep.cli.output import AsJson, print_json, print_table, progress, say, size


def explain(
    model: shared.Model,
    target: shared.Target = None,
    input_file: shared.Input = None,
    shapes: shared.Shapes = None,
    seed: shared.Seed = 0,
    provider: shared.Provider = None,
    policy: shared.PolicyName = None,
    precision: shared.Precision = None,
    as_json: AsJson = False,
) -> None:
    """Show which device runs a model and why, its fused kernels and its memory."""
    session = shared.open_session(model, provider, policy, precision, target)
    feed = shared.read_feed(session, input_file, shapes, seed)
    with progress("Compiling"):
        report = session.explain(feed)
    if as_json:
        print_json(report.to_dict())
        return
    kernels = [
        (number, one.name, one.library or size(one.binary_bytes), abridged(one.nodes), one.note)
        for number, one in enumerate(report.kernels, 1)
    ]
    print_table("Kernels", ("#", "Kernel", "Library or size", "Nodes", "Note"), kernels)
    devices = [("yes" if one.chosen else "no", one.provider, one.device, one.reason) for one in report.devices]
    print_table(f"Devices, for {report.request}", ("Chosen", "Provider", "Device", "Why"), devices)
    counts = Counter((one.provider, one.reason) for one in report.placements)
    print_table("Placement", ("Nodes", "Provider", "Why"), [(count, *place) for place, count in counts.items()])
    on_host = set(report.host_nodes)
    host = [(one.node, one.op_type, one.reason) for one in report.placements if one.node in on_host]
    print_table("Nodes on the host", ("Node", "Operator", "Why"), host)
    say(report.summary())
