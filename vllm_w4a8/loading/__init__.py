"""From the tensors that stream past to one rank's shard of each matrix."""
