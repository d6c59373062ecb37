"""vLLM's offline engine, for the commands that run a model themselves."""
