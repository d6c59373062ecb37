"""New weights for a running engine, which never answers from a mix of old and new."""
