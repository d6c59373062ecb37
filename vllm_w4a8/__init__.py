"""INT4 weights with INT8 or FP8 activations for vLLM: `--quantization w4a8_moe`."""

__version__ = "0.1.0"


def register() -> None:
    """Make `w4a8_moe` known to vLLM, which calls this in every process. Calling it again is harmless."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from .config import W4A8Config
    from .options import NAME
    from .refusals import accepts_vllm_version

    register_quantization_config(NAME)(W4A8Config)
    if accepts_vllm_version():  # any other must still serve without the flag
        from . import modelopt_config

        modelopt_config.install()
