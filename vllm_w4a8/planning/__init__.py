"""The plan for a checkpoint: which of its tensors each layer of the model gets, and what it then runs."""
