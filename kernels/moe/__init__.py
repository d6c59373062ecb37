"""A MoE call's descriptor and its parts. `pipeline` runs one on the GPU."""

from .epilogue import Activation, Adapter, Epilogue
from .problem import MoECall
from .routing import RouterLogits, Routing, Scoring, TopK
from .shared import SharedExpert, SharedFormat, SharedOutput

__all__ = [
    "Activation",
    "Adapter",
    "Epilogue",
    "MoECall",
    "RouterLogits",
    "Routing",
    "Scoring",
    "SharedExpert",
    "SharedFormat",
    "SharedOutput",
    "TopK",
]
