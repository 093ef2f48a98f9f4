"""Domain-incremental data sets. Each class is named `<domain>/<class>`."""

import numpy as np
from PIL import Image as Pillow

from hidekit.data.folders import Classes
from hidekit.data.images import Image

ANGLES = (0, 45, 90, 135)
_SUPERCLASSES = {  # As CIFAR-100's authors group its classes.
    "aquatic mammals": "beaver dolphin otter seal whale",
    "fish": "aquarium_fish flatfish ray shark trout",
    "flowers": "orchid poppy rose sunflower tulip",
    "food containers": "bottle bowl can cup plate",
    "fruit and vegetables": "apple mushroom orange pear sweet_pepper",
    "electrical devices": "clock keyboard lamp telephone television",
    "furniture": "bed chair couch table wardrobe",
    "insects": "bee beetle butterfly caterpillar cockroach",
    "large carnivores": "bear leopard lion tiger wolf",
    "man-made outdoor things": "bridge castle house road skyscraper",
    "natural outdoor scenes": "cloud forest mountain plain sea",
    "large omnivores and herbivores": "camel cattle chimpanzee elephant kangaroo",
    "medium mammals": "fox porcupine possum raccoon skunk",
    "non-insect invertebrates": "crab lobster snail spider worm",
    "people": "baby boy girl man woman",
    "reptiles": "crocodile dinosaur lizard snake turtle",
    "small mammals": "hamster mouse rabbit shrew squirrel",
    "trees": "maple_tree oak_tree palm_tree pine_tree willow_tree",
    "vehicles 1": "bicycle bus motorcycle pickup_truck train",
    "vehicles 2": "lawn_mower rocket streetcar tank tractor",
}


def superclasses(fine: Classes) -> Classes:
    """CIFAR-100's 20 superclasses. Domain k has the k-th class of each, by name."""
    return {
        f"subclass {k}/{name}": fine.get(member, [])
        for name, members in _SUPERCLASSES.items()
        for k, member in enumerate(members.split(), 1)
    }


def rotated(digits: Classes) -> Classes:
    """A domain for each angle. The images are dealt among them, so none is in two."""
    return {
        f"{angle} degrees/{name}": [_turn(image, angle) for image in images[k :: len(ANGLES)]]
        for name, images in digits.items()
        for k, angle in enumerate(ANGLES)
    }


def _turn(image: Image, angle: int) -> Image:
    larger = Pillow.fromarray(image.decode()).resize((32, 32), Pillow.Resampling.BICUBIC)
    return Image(image.name, np.asarray(larger.rotate(angle, Pillow.Resampling.BILINEAR)))
