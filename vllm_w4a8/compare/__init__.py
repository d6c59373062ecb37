"""How far quantized checkpoints are from their model: KL divergence, top tokens and task scores."""
