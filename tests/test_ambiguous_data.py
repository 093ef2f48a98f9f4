"""Data that could be read in two ways is read as it was meant, or refused with the cause."""

import shutil
import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import write_data
from PIL import Image
from test_data import stream
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from hidekit import HidekitError
from hidekit.data import arrays
from hidekit.data.arrays import as_images
from hidekit.data.checks import describe_copies

COLOURS = {"apple": (200, 0, 0), "leaf": (0, 200, 0), "sea": (0, 0, 200)}
RANDOM = np.random.default_rng(0)
X, Y = RANDOM.integers(0, 256, (12, 8, 8, 3), np.uint8), np.arange(12) % 2


@pytest.fixture
def folder(tmp_path):
    """Three classes, each of one colour, which tells an image's true class."""
    for name, colour in COLOURS.items():
        (tmp_path / "colours" / name).mkdir(parents=True)
        for row in range(2):
            Image.new("RGB", (8, 8 + row), colour).save(tmp_path / "colours" / name / f"{row}.png")
    return tmp_path / "colours"


def colours(data):
    classes, _ = arrays.read(arrays.save(data))
    return {name: {tuple(i.decode()[0, 0]) for i in images} for name, images in classes.items()}


class Reversed(ImageFolder):
    def find_classes(self, directory):
        return list(COLOURS), {"apple": 2, "leaf": 1, "sea": 0}


class Wrapper(Dataset):
    def __init__(self, dataset, change=int, **attributes):
        self.dataset, self.change = dataset, change
        vars(self).update(attributes)

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, row):
        image, label = self.dataset[row]
        return image, self.change(label)


def altered(dataset, **attributes):
    vars(dataset).update(attributes)
    return dataset


def flip(label):
    return 2 - label


NAMED = {
    "its own class_to_idx": Reversed,
    "a transform that keeps labels": lambda f: ImageFolder(f, target_transform=torch.tensor),
    "a transform to names": lambda f: ImageFolder(f, target_transform=list(COLOURS).__getitem__),
    "a wrapper's own classes": lambda f: Wrapper(ImageFolder(f), flip, classes=[*COLOURS][::-1]),
    "a wrapper that keeps labels": lambda f: Wrapper(Subset(ImageFolder(f), [5, 3, 1])),
    "a subset of a subset": lambda f: Subset(Subset(ImageFolder(f), [5, 4, 2, 0]), [3, 2, 0]),
    "parts that number their classes differently": lambda f: ConcatDataset(
        [Subset(ImageFolder(f), [0, 2]), Subset(Reversed(f), torch.tensor([4, 5]))]
    ),
    "classes in an array": lambda f: altered(ImageFolder(f), classes=np.array([*COLOURS])),
    "class_to_idx alone": lambda f: altered(Reversed(f), classes=None),
}


@pytest.mark.parametrize("case", NAMED)
def test_apples_are_called_apples(folder, case):
    assert colours(NAMED[case](folder)) == {name: {colour} for name, colour in COLOURS.items()}


REFUSED = {
    "target_transform changes the labels": lambda f: ImageFolder(f, target_transform=flip),
    "Wrapper changes the labels": lambda f: Wrapper(ImageFolder(f), flip),
    "different labels to apple, sea": lambda f: Wrapper(
        Reversed(f), classes=[*COLOURS], class_to_idx={"apple": 2, "sea": 0}
    ),
    "Several classes are called crane": lambda f: Wrapper(
        ImageFolder(f), classes=["crane", "leaf", "crane"]
    ),
    "label 2, but names only 0, 1": lambda f: Wrapper(ImageFolder(f), classes=["a", "b"]),
    "label -1, which may mean": lambda f: Wrapper(ImageFolder(f), lambda y: y - 1, classes="abc"),
    "others are only numbers": lambda f: ImageFolder(f) + TensorDataset(*map(torch.tensor, (X, Y))),
}


@pytest.mark.parametrize("message", REFUSED)
def test_class_names_that_may_not_fit_are_refused(folder, message):
    with pytest.raises(HidekitError, match=message):
        arrays.save(REFUSED[message](folder))


@pytest.mark.parametrize("label", [-1, np.nan, None, pd.NA, 0.5, ""], ids=repr)
def test_a_missing_label_is_no_class(label):
    with pytest.raises(HidekitError, match=r"Item 11 of train has the label .* may mean"):
        arrays.save((X, [*Y[:-1], label]))


def test_labels_in_any_container_are_the_same_labels():
    frame = pd.DataFrame({"label": Y}, index=range(100, 112))
    others = frame, frame["label"], Y[:, None], Y.astype(float), torch.tensor(Y), Y.astype(bytes)
    assert {arrays.save((X, labels)) for labels in others} == {arrays.save((X, Y))}


@pytest.mark.parametrize(
    "keys", ["x_valid y_valid", "x_test labels_test", "Xtest Ytest", "eval_images eval_labels"]
)
def test_an_npz_is_tested_on_its_test_images(keys):
    images, labels = keys.split()
    np.savez("data.npz", x_train=X[:8], y_train=Y[:8], **{images: X[8:], labels: Y[8:]})
    found = stream("data.npz", shuffle_classes=False)
    assert len(found.train) == 8
    np.testing.assert_array_equal([i.decode() for i in found.test.images], X[[8, 10, 9, 11]])


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"x_test": X}, "test split, .* has x_test; it needs"),
        ({"x_holdout": X, "y_holdout": Y}, "also has x_holdout, which may set test images apart"),
        ({"is_test": Y}, "also has is_test"),
        ({"images": X}, "has x, images, y; it needs one"),
    ],
)
def test_no_array_of_an_npz_is_dropped_unseen(more, message):
    np.savez("data.npz", x=X, y=Y, **more)
    with pytest.raises(HidekitError, match=message):
        stream("data.npz")


def test_an_npz_with_three_splits_says_which_it_skips():
    np.savez("data.npz", x=X[:6], y=Y[:6], x_val=X[6:8], y_val=Y[6:8], x_test=X[8:], y_test=Y[8:])
    with pytest.warns(UserWarning, match="Skipped in .*: x_val, y_val"):
        assert len(stream("data.npz").test) == 4


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_an_array_is_as_many_images_as_it_holds(kind):
    def decoded(pictures):
        return np.array([image.decode() for image in as_images(pictures)])

    colour, grey = X[0], X[..., 0]
    for one in (kind(colour), [kind(colour.transpose(2, 0, 1))], kind(X[:1])):
        np.testing.assert_array_equal(decoded(one), X[:1])
    for count in (1, 2, 5):
        np.testing.assert_array_equal(decoded(kind(grey[:count]))[..., 1], grey[:count])
    np.testing.assert_array_equal(decoded(list(kind(grey[:3])))[..., 1], grey[:3])
    for count in (3, 4):
        with pytest.raises(HidekitError, match=f"one colour image or {count} grey ones"):
            as_images(kind(grey[:count]))
    with pytest.raises(HidekitError, match="too many bands"):
        as_images(kind(np.zeros((2, 8, 8, 13))))


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_resized_fractions_may_overshoot(mode):
    squares = np.kron(RANDOM.integers(0, 2, (16, 16)), np.ones((2, 2))).astype(np.uint8) * 255
    resize = transforms.Resize(75, transforms.InterpolationMode(mode))
    resized = resize(transforms.ToTensor()(squares))
    assert mode == "bilinear" or resized.max() > 1.2
    (image,) = as_images(resized)
    np.testing.assert_allclose(image.decode()[..., 0], 255 * resized[0].clamp(0, 1), atol=0.501)
    with pytest.raises(HidekitError, match="white is ambiguous"):
        as_images(transforms.Normalize(0.13, 0.31)(resized))


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("train/a/00.png train/b/00.png", "Line 1 of .* has 2 paths"),
        ('["train/a/00.png", "train/b/00.png"]', "has 2 paths"),
        ("train/a/00.png\ntrain/b/00.png\ntrain/b/01", "Line 3 of .* the image 01, but not by"),
        ("train/a/01 7\ntrain/a/00.png 7\ntrain/b/00.png 8", "Line 1 of .* the image 01"),
        ("train/a/00.png,a\ntrain/b/00.png,b\ntrain/b/01.npy,b", "Line 3"),
    ],
)
def test_no_line_of_a_split_list_is_half_read(tmp_path, lines, message):
    Path("list.txt").write_text(lines)
    with pytest.raises(HidekitError, match=message):
        stream(write_data(tmp_path / "data", "ab", 3, 1), test_list="list.txt")


def test_a_yaml_label_is_not_taken_for_an_image(tmp_path):
    Path("list.yaml").write_text("data:\n- train/a/10.png\n- train/b/10.png\ntargets:\n- 10\n- 11")
    assert len(stream(write_data(tmp_path / "data", "ab", 12, 1), test_list="list.yaml").test) == 2


def write_colour_png(file, values):
    """Pillow cannot write 16-bit colour."""

    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = b"IHDR" + struct.pack(">IIBBBBB", *values.shape[1::-1], 16, 2, 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    parts = header, b"IDAT" + zlib.compress(rows), b"IEND"
    file.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts)))


def write_bands(file, values):
    """A TIFF of uint8 [H, W, bands] that names no colours, as satellite data comes."""
    height, width, bands = values.shape
    tags = {256: width, 257: height, 258: 8, 262: 1, 273: 8, 277: bands, 279: values.size}
    entries = b"".join(struct.pack("<HHII", tag, 4, 1, value) for tag, value in tags.items())
    head = b"II*\0" + struct.pack("<I", 8 + values.size)
    file.write_bytes(head + values.tobytes() + struct.pack("<H", len(tags)) + entries + bytes(4))


def write_pages(file, values):
    first, *others = map(Image.fromarray, values.transpose(2, 0, 1))
    first.save(file, save_all=True, append_images=others)


def write_plainly(file, values):
    Image.fromarray(values).save(file)


DEEP = X[0].astype(np.uint16)
INFRARED = np.dstack([X[0], 20 + X[1, ..., 0] // 3])


@pytest.mark.parametrize(
    ("suffix", "write", "values", "cause"),
    [
        ("png", write_plainly, DEEP[..., 0] * 16, "at most 12 of its 16 bits"),
        ("png", write_plainly, DEEP[..., 0], "at most 12 of its 16 bits"),
        ("tif", write_plainly, DEEP[..., 0] * 16, "at most 12 of its 16 bits"),
        ("pgm", write_plainly, DEEP[..., 0] * 16, "at most 12 of its 16 bits"),
        ("png", write_colour_png, DEEP * 16, "at most 12 of its 16 bits"),
        ("tif", write_plainly, INFRARED, "a measurement such as infrared"),
        ("tif", write_bands, X[0].repeat([4, 4, 5], axis=2), "it has 13 bands"),
        ("tif", write_pages, X[0].repeat([4, 4, 5], axis=2), "it has 13 pages"),
        ("png", write_plainly, X[0] // 16, "32 of 32 training images are nearly black"),
        ("png", write_plainly, 255 - X[0] // 16, "32 of 32 training images are nearly white"),
    ],
)
def test_images_of_an_unclear_range_or_bands_get_one_message(
    tmp_path, suffix, write, values, cause
):
    for name in "ab":
        (tmp_path / "data" / name).mkdir(parents=True)
        for row in range(20):
            write(tmp_path / "data" / name / f"{row}.{suffix}", values)
    with pytest.raises(HidekitError) as error:
        stream(tmp_path / "data").check_images()
    assert str(error.value).count(cause) == 1
    assert str(error.value).count(f".{suffix}") <= 4


def test_the_whole_range_of_16_bits_and_real_transparency_are_read(tmp_path):
    write_colour_png(tmp_path / "deep.png", DEEP * 257)
    np.testing.assert_array_equal(as_images("deep.png")[0].decode(), X[0])
    cut_out = np.dstack([X[0], 255 * np.tri(8, dtype=np.uint8)])
    Image.fromarray(cut_out).save("cut.tif", append_images=[Image.new("RGB", (2, 2))])
    expected = np.where(np.tri(8)[..., None], X[0], 255)
    np.testing.assert_array_equal(as_images("cut.tif")[0].decode(), expected)


def test_copies_are_found_by_their_pixels(tmp_path):
    data = write_data(tmp_path / "data", "ab", 3, 2)
    assert describe_copies(stream(data).check_images()) == ""
    shutil.copy(data / "train" / "a" / "01.png", data / "test" / "a" / "same.png")
    Image.open(data / "train" / "b" / "02.png").save(data / "test" / "b" / "again.bmp")
    assert stream(data, shuffle_classes=False).check_images() == {
        "count": 2,
        "of": 6,
        "examples": ["test/a/same.png = train/a/01.png", "test/b/again.bmp = train/b/02.png"],
    }
