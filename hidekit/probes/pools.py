"""Which members of a pool of prompts each task's test images use."""

import pandas as pd
from torch import Tensor

from hidekit.core.errors import check_frame
from hidekit.methods.coda import Coda
from hidekit.methods.dualprompt import DualPrompt
from hidekit.methods.l2p import L2P
from hidekit.probes.access import probe, view
from hidekit.runs.metrics import share_on_earlier
from hidekit.runs.run import Run


def _by_task(run: Run, kind: type | tuple[type, ...]) -> list[Tensor]:
    """Each task's images' weights on the pool's members, after the last task."""
    model, test = view(run, kind)
    weights = model.selection(test.images)
    return [weights[test.tasks == task] for task in range(run.config.tasks)]


@probe
def prompt_selection(run: Run) -> pd.DataFrame:
    """The `share` of each `task`'s test images that select each `prompt`, in L2P or DualPrompt.

    In a collapsed pool, every task selects the same few.
    """
    rows = [
        (task, prompt, share)
        for task, chosen in enumerate(_by_task(run, (L2P, DualPrompt)), 1)
        for prompt, share in enumerate(chosen.mean(0).tolist(), 1)
    ]
    return pd.DataFrame(rows, columns=["task", "prompt", "share"])


@probe
def component_attention(run: Run) -> pd.DataFrame:
    """CODA-Prompt: the `weight` that a `task`'s test images put on a `source` task's components.

    It is the sum of |cos(q ⊙ A, K)| over those components in one `block`, averaged over images.
    """
    rows = []
    for task, cosines in enumerate(_by_task(run, Coda), 1):
        weights = cosines.abs().mean(0).unflatten(0, (run.config.tasks, -1)).sum(1)
        for block, sources in enumerate(weights.T.tolist(), 1):
            rows += [(task, block, source, w) for source, w in enumerate(sources, 1)]
    return pd.DataFrame(rows, columns=["task", "block", "source", "weight"])


def old_prompt_attention(source: Run | pd.DataFrame) -> pd.DataFrame:
    """For each `task` and `block`, the `share` of attention on earlier tasks' components.

    Give a CODA-Prompt run, or its `component_attention`. Later tasks' components are left out, so
    this is the share just after the task was learned. `even` is the share if all weighed the same.
    """
    frame = component_attention(source) if isinstance(source, Run) else source
    check_frame("component_attention", frame, "task", "block", "source", "weight")
    return share_on_earlier(frame)
