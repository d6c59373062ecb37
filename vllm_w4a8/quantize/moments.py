"""What calibration learns about the inputs of a batch of matrices."""

import torch
from torch import Tensor

_DAMPING = 0.1  # of the mean diagonal
_PRIOR_TOKENS = 2.0  # for each input channel
_SCORED_ROWS = 64


class Moments:
    """Weighted second moments and each channel's largest value, for E matrices of K input channels."""

    def __init__(self, matrices: int, columns: int, device: torch.device) -> None:
        self.second = torch.zeros(matrices, columns, columns, device=device)
        self.peaks = torch.zeros(matrices, columns, device=device)
        self._mass, self._mass_squared = torch.zeros(2, matrices, device=device)

    def add(self, x: Tensor, gains: Tensor | None = None) -> None:
        """Add float32 rows [e, R, K] to the first e matrices. A row counts as its gain [e, R] squared."""
        count = len(x)
        self.peaks[:count] = torch.maximum(self.peaks[:count], peaks_of(x))
        if gains is None:
            gains = x.new_ones(x.shape[:2])
        else:
            x = x * gains[..., None]
        self.second[:count].baddbmm_(x.mT, x)
        self._mass[:count] += gains.square().sum(1)
        self._mass_squared[:count] += gains.pow(4).sum(1)

    def _tokens(self) -> Tensor:
        """Kish's effective sample size."""
        return self._mass.square() / self._mass_squared.clamp(min=1e-30)

    def hessian(self, pooled: "Moments | None" = None) -> Tensor:
        """The estimate to solve with: the fewer tokens a matrix saw, the more it leans on a prior.

        The prior is its own inputs without their correlations, averaged with the layer's `pooled` moments.
        """
        prior_tokens = _PRIOR_TOKENS * self.second.shape[-1]
        share = (prior_tokens / (self._tokens() + prior_tokens))[:, None, None]
        hessian = _unit_diagonal(self.second)
        diagonal = hessian.diagonal(dim1=1, dim2=2)
        uncorrelated = diagonal * share[:, 0]
        hessian.mul_(1 - share)
        if pooled is not None:
            hessian.addcmul_(_unit_diagonal(pooled.second), share / 2)
            uncorrelated /= 2
        diagonal += uncorrelated + _DAMPING
        return hessian

    def fit(self, cross: Tensor) -> Tensor:
        """Weights [E, N, K] that predict targets from the inputs, given their summed products [E, K, N].

        It is a ridge regression, stiffer for fewer tokens, and zero if the moments do not factorize.
        """
        size = self.second.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
        system = self.second / size
        ridge = _DAMPING + self.second.shape[-1] / self._tokens().clamp(min=1)
        system.diagonal(dim1=1, dim2=2).add_(ridge[:, None])
        lower, info = torch.linalg.cholesky_ex(system)
        half = torch.linalg.solve_triangular(lower, cross / size, upper=False)
        weights = torch.linalg.solve_triangular(lower.mT, half, upper=True).mT
        return weights.masked_fill((info != 0)[:, None, None], 0)

    def energy(self, weight: Tensor, minus: Tensor | None = None) -> Tensor:
        """[E]: the summed squared output of `weight - minus` [E, N, K], for evenly spaced rows of it."""
        step = max(1, weight.shape[1] // _SCORED_ROWS)
        rows = weight[:, ::step].float() - (0 if minus is None else minus[:, ::step])
        return (rows @ self.second * rows).sum((1, 2))


def peaks_of(x: Tensor) -> Tensor:
    """The largest magnitude in each column of [..., R, K]."""
    return torch.maximum(x.amax(-2), -x.amin(-2)).float()


def _unit_diagonal(second: Tensor) -> Tensor:
    return second / second.diagonal(dim1=1, dim2=2).mean(1).clamp(min=1e-30)[:, None, None]
