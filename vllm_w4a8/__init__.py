"""4-bit weights with INT8 or FP8 activations for vLLM: `--quantization w4a8_moe`."""

from typing import Any

__version__ = "0.2.0"


def register() -> None:
    """Make `w4a8_moe` known to vLLM, which calls this in every process. Calling it again is harmless."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .compat.version import accepts_vllm_version
    from .config import W4A8Config
    from .errors import NAME

    register_quantization_config(NAME)(W4A8Config)
    if accepts_vllm_version():  # any other must still serve without the flag
        from .compat import patches

        patches.wrap_modelopt_config()
        patches.wrap_config_reading()
        patches.wrap_model_creation(_create_model)
        patches.wrap_reloading()
        patches.wrap_engines(_guard_engine)


def _create_model(*arguments: Any) -> Any:
    """Only a model under the flag imports the rest."""
    from .engine.startup import create_model

    return create_model(*arguments)


def _guard_engine(engine: Any) -> None:
    from .engine.reloading.gate import guard_engine

    guard_engine(engine)
