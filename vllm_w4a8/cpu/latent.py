"""Multi-head latent attention that can be built but never runs, for `inspect` on a machine without a GPU."""

from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend as Backend
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl


class _Sparse(CPUMLAImpl):
    is_sparse, supports_dense_mha_prefill = True, False


class SparseBackend(Backend):
    @staticmethod
    def get_impl_cls() -> type[CPUMLAImpl]:
        return _Sparse
