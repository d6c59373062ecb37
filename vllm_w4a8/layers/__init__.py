"""vLLM's quantization methods for linears and experts."""
