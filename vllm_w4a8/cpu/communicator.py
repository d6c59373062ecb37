"""The collectives over uneven shares that data parallelism needs and vLLM's CPU communicator lacks."""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator


class GlooCommunicator(CpuCommunicator):
    def all_gatherv(
        self, input_: torch.Tensor | list[torch.Tensor], dim: int = 0, sizes: list[int] | None = None
    ) -> torch.Tensor | list[torch.Tensor]:
        if isinstance(input_, torch.Tensor):
            return self._gather_shares(input_, dim, sizes)
        return [self._gather_shares(tensor, dim, sizes) for tensor in input_]

    def reduce_scatterv(
        self, input_: torch.Tensor, dim: int = -1, sizes: list[int] | None = None
    ) -> torch.Tensor:
        total = self.all_reduce(input_.clone(memory_format=torch.contiguous_format))
        shares = total.split(sizes or total.shape[dim] // self.world_size, dim)
        return shares[self.rank_in_group].contiguous()

    def _gather_shares(self, share: torch.Tensor, dim: int, sizes: list[int] | None) -> torch.Tensor:
        share = share.movedim(dim, 0)
        sizes = sizes or [len(share)] * self.world_size
        gathered = share.new_empty(sum(sizes), *share.shape[1:])
        parts = gathered.split(sizes)
        parts[self.rank_in_group].copy_(share)
        for rank, part in zip(self.ranks, parts, strict=True):
            # As bytes, because gloo knows no FP8.
            torch.distributed.broadcast(part.view(torch.uint8), rank, group=self.device_group)
        return gathered.movedim(0, dim)
