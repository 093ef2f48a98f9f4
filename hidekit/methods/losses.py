"""Contrastive regularisation (CR). Both forms use raw dot products, so norms set its strength."""

import torch
import torch.nn.functional as F
from torch import Tensor


def cr_paper(features: Tensor, old_means: Tensor, temperature: float) -> Tensor:
    """Eq. (9), for `features` [B, d] and `old_means` [C, d]. It is zero in the first task."""
    if not len(old_means):
        return features.new_zeros(())
    scores = features @ torch.cat([old_means, features]).T / temperature  # [B, C + B]
    return scores.log_softmax(1)[:, : len(old_means)].mean(1).sum()


def cr_code(features: Tensor, old_means: Tensor, temperature: float) -> Tensor:
    """The released code's form: every mean and every feature should be most like itself."""
    rows = torch.cat([old_means, features])  # [C + B, d]
    return F.cross_entropy(rows @ rows.T / temperature, torch.arange(len(rows), device=rows.device))


CR = {"paper": cr_paper, "code": cr_code}
