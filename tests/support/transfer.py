"""A weight transfer back end with no trainer: vLLM's NCCL one, reading its tensors from a file."""

from dataclasses import dataclass

from vllm.distributed.weight_transfer import WeightTransferEngineFactory
from vllm.distributed.weight_transfer.base import WeightTransferUpdateInfo
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

from tests.support.compressed import read_tensors
from tests.support.server import Inspector

TRANSFER = dict(weight_transfer_config={"backend": "file"})


@dataclass
class FileUpdate(WeightTransferUpdateInfo):
    directory: str


class FileTransfer(NCCLWeightTransferEngine):
    update_info_cls = FileUpdate

    def receive_weights(self, update_info):
        """As from a broadcast: on the device, and one tensor a call."""
        for name, tensor in read_tensors(update_info.directory).items():
            self.model.load_weights([(name, tensor.to(self.device))])


WeightTransferEngineFactory.register_engine("file", FileTransfer)


def update_weights(llm, directory):
    """What a trainer does after a step. The engine must have been started with `TRANSFER`."""
    llm.start_weight_update()
    llm.update_weights({"update_info": {"directory": str(directory)}})
    llm.finish_weight_update()


class Trainer(Inspector):
    """Mixed into a server's worker, as RL frameworks do."""

    def send_all_but(self, directory, part):
        self.reload_weights(item for item in read_tensors(directory).items() if part not in item[0])
