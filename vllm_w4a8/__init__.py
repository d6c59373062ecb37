"""INT4 weights with INT8 or FP8 activations for vLLM: `--quantization w4a8_moe`."""

__version__ = "0.1.0"
