"""A checkpoint as its files have it: the configs, the headers and their formats. Imports no vLLM."""
