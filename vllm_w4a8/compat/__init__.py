"""All that is private in vLLM, differs between its releases, or is replaced in it."""
