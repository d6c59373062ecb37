"""Plans without an engine: of one layer, and of a whole checkpoint by `inspect`."""

import io
import json
from contextlib import redirect_stdout, suppress
from types import SimpleNamespace

from vllm_w4a8.checkpoints.names import Kind
from vllm_w4a8.cli import main
from vllm_w4a8.options import Options
from vllm_w4a8.planning.layers import LayerInfo, Part
from vllm_w4a8.planning.plan import Request, plan_layer


def linear_info(*modules, size=(128, 128)):
    """A layer of attention that stacks these modules."""
    parts = tuple(Part(module, (slot,)) for slot, module in enumerate(modules))
    return LayerInfo(modules[0], Kind.ATTENTION, parts, dict.fromkeys(range(len(modules)), size))


def experts_info(name, count, size=(128, 128)):
    leaves = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
    parts = [
        Part(f"{name}.{e}.{leaf}", ((e, shard),)) for e in range(count) for shard, leaf in leaves.items()
    ]
    return LayerInfo(name, Kind.EXPERTS, tuple(parts), {part.slots[0]: size for part in parts})


def scheme_for(checkpoint, info, **options):
    return plan_layer(info, checkpoint, Request(Options(**options))).scheme


def inspected(model, *arguments):
    """What `vllm-w4a8 inspect --json` prints, as attributes."""
    with redirect_stdout(io.StringIO()) as printed, suppress(SystemExit):
        main(["inspect", str(model), "--json", *map(str, arguments)])
    return SimpleNamespace(**json.loads(printed.getvalue()))
