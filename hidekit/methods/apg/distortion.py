"""APG's strong augmentation: RandAugment, erasing, then mixup or CutMix, with smoothed labels."""

import torch
from torch import Tensor

_SMOOTHING = 0.1
_GROUPS = 12  # A batch is in random order, and its parts each get one draw of the operations.


def distort(
    pixels: Tensor, labels: Tensor, classes: int, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The changed `pixels`, and each image's target as a distribution over `classes`."""
    from torchvision.transforms import v2

    each = v2.Compose([v2.RandAugment(magnitude=9), v2.RandomErasing(0.25, value=128)])
    mix = v2.RandomChoice(
        [v2.MixUp(alpha=0.8, num_classes=classes), v2.CutMix(alpha=1.0, num_classes=classes)]
    )
    with torch.random.fork_rng([]):  # torchvision draws from the global generator.
        torch.default_generator.manual_seed(int(torch.randint(2**62, (), generator=random)))
        changed = torch.cat([each(part) for part in pixels.float().round().byte().chunk(_GROUPS)])
        mixed, targets = mix(changed.float(), labels)
    return mixed, (1 - _SMOOTHING) * targets + _SMOOTHING / classes
