"""The benchmarks' loaders, on small archives in the real layouts, served from loopback."""

import gzip
import hashlib
import io
import pickle
import re
import shutil
import struct
import tarfile
import threading
import weakref
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
from helpers import write_class, write_data
from PIL import Image
from torchvision.datasets import CIFAR10, SVHN, FashionMNIST

from hidekit import HidekitError
from hidekit.core.downloads import Published
from hidekit.data import images, photographs, small
from hidekit.data.division import load_stream
from hidekit.data.pixels import stack
from hidekit.runs.config import configure

NAMES = [*photographs.ARCHIVES, *small.FILES]
DEBIAN = Path("/usr/share/datasets/fashion-mnist")


def stream(data, **settings):
    tasks = {} if data == "five-datasets" or "+" in str(data) else {"tasks": 2}
    return load_stream(configure("paper", data=data, **tasks | settings))


def content(of):
    return of.classes, of.train.digest, of.test.digest


def md5(data):
    return hashlib.md5(data).hexdigest()


def grey(label, row):
    """An image whose level tells its label."""
    return 20 * label + row % 10


def picture(label, row, kind="JPEG"):
    file = io.BytesIO()
    Image.new("L", (40, 30), grey(label, row)).save(file, kind, quality=100)
    return file.getvalue()


def tar(files, mode):
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return content.getvalue()


def levels(count, start):
    labels = np.arange(count) % 10
    return np.uint8([grey(label, start + row // 10) for row, label in enumerate(labels)]), labels


def imagenet_r(order=1):
    files = [(f"imagenet-r/n0{c}/art_{i}.jpg", picture(c, i)) for c in range(4) for i in range(10)]
    return tar(dict([("imagenet-r/README.txt", b"n00 goldfish"), *files][::order]), "w")


def cub200():
    rows = [(c, i, f"00{c + 1}.Bird/Bird_{c}{i}.jpg") for c in range(4) for i in range(5)]
    files = {f"images/{name}": picture(c, i) for c, i, name in rows}
    tables = {
        "images.txt": [name for *_, name in rows],
        "image_class_labels.txt": [c + 1 for c, *_ in rows],
        "train_test_split.txt": [int(i < 3) for _, i, _ in rows],
    }
    for name, column in tables.items():
        files[name] = "".join(f"{n} {value}\n" for n, value in enumerate(column, 1)).encode()
    return tar(
        {f"CUB_200_2011/{k}": v for k, v in files.items()} | {"attributes.txt": b"1"}, "w:gz"
    )


def idx():
    files = []
    for values, labels in (levels(30, 0), levels(20, 3)):
        pixels = values.repeat(28 * 28).tobytes()
        files.append(struct.pack(">4I", 2051, len(labels), 28, 28) + pixels)
        files.append(struct.pack(">2I", 2049, len(labels)) + np.uint8(labels).tobytes())
    return list(map(gzip.compress, files))


def svhn(monkeypatch):
    files = []
    for split, (values, labels) in {"train": levels(30, 0), "test": levels(20, 3)}.items():
        file, pixels = io.BytesIO(), np.tile(values, (32, 32, 3, 1))
        scipy.io.savemat(file, {"X": pixels, "y": np.where(labels, labels, 10)[:, None]})
        files.append(file.getvalue())
        monkeypatch.setitem(SVHN.split_list, split, [*SVHN.split_list[split][:2], md5(files[-1])])
    return files


def cifar10(monkeypatch):
    def batch(values, labels):
        return pickle.dumps({"data": values.repeat(3072).reshape(-1, 3072), "labels": list(labels)})

    train = {f"data_batch_{n + 1}": batch(*levels(10, n)) for n in range(5)}
    test = {"test_batch": batch(*levels(20, 5))}
    meta = pickle.dumps({"label_names": list("abcdefghij")})
    for name, files in {"train_list": train, "test_list": test}.items():
        monkeypatch.setattr(CIFAR10, name, [[file, md5(data)] for file, data in files.items()])
    monkeypatch.setitem(CIFAR10.meta, "md5", md5(meta))
    files = train | test | {"batches.meta": meta}
    return tar({f"cifar-10-batches-py/{name}": data for name, data in files.items()}, "w:gz")


def notmnist():
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for label, letter in enumerate("ABCDEFGHIJ"):
            for row in range(5):
                split = "Train" if row < 3 else "Test"
                archive.writestr(f"notMNIST/{split}/{letter}/{row}.png", picture(label, row, "PNG"))
        archive.writestr("notMNIST/Train/A/broken.png", b"")
    return content.getvalue()


def satellite(root):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for label, name in enumerate(("AnnualCrop", "Forest", "River", "SeaLake")):
            for row in range(10):
                archive.writestr(f"{root}/{name}/{name}_{row}.jpg", picture(label, row))
    return content.getvalue()


@pytest.fixture
def offered(loopback, monkeypatch):
    """Every data set is on the server. This gives the paths of each one's files there."""
    contents = {
        "imagenet-r": [imagenet_r()],
        "cub200": [cub200()],
        "eurosat": [satellite("EuroSAT_RGB")],
        "resisc45": [satellite("NWPU-RESISC45")],
        "mnist": idx(),
        "fashion-mnist": idx(),
        "svhn": svhn(monkeypatch),
        "cifar10": [cifar10(monkeypatch)],
        "notmnist": [notmnist()],
    }
    paths = {}
    for name, files in contents.items():
        real = small.FILES.get(name) or [photographs.ARCHIVES[name]]
        paths[name] = [f"/{name}/{Path(file.url).name}" for file in real]
        loopback.files |= zip(paths[name], files, strict=True)
        local = [
            Published(loopback.url + path, file.md5 and md5(loopback.files[path]))
            for file, path in zip(real, paths[name], strict=True)
        ]
        if name in small.FILES:
            monkeypatch.setitem(small.FILES, name, local)
        else:
            monkeypatch.setitem(photographs.ARCHIVES, name, local[0])
    return paths


@pytest.mark.parametrize(
    ("name", "counts"),
    [
        *((name, (4, 32, 8)) for name in ("imagenet-r", "eurosat", "resisc45")),
        ("cub200", (4, 12, 8)),
        *((name, (10, 30, 20)) for name in ("mnist", "fashion-mnist", "svhn", "notmnist")),
        ("cifar10", (10, 50, 20)),
    ],
)
def test_a_download_has_its_labels_and_split_and_is_kept(loopback, offered, name, counts):
    found = stream(name, shuffle_classes=False)
    assert (len(found.classes), len(found.train), len(found.test)) == counts
    order = FashionMNIST.classes if name == "fashion-mnist" else found.classes
    for split in (found.train, found.test):
        for image, label in zip(split.images, split.labels, strict=True):
            assert image.decode()[0, 0].tolist() == [image.decode().max()] * 3
            assert image.decode().max() // 20 == order.index(found.classes[label])
    assert not {i.key for i in found.train.images} & {i.key for i in found.test.images}
    loopback.files.clear()
    assert content(stream(name, shuffle_classes=False)) == content(found)


@pytest.mark.parametrize("name", NAMES)
def test_a_bad_download_leaves_nothing_and_says_what_to_fetch(loopback, offered, tmp_path, name):
    path, downloads = offered[name][0], tmp_path / "downloads"
    whole, advice = loopback.files[path], f". Fetch {loopback.url}{path} and put it in {downloads}"

    def refused(cause):
        with pytest.raises(HidekitError) as error:
            stream(name)
        assert re.search(f"{cause}.*{re.escape(advice)}", str(error.value))
        assert not [file for file in downloads.rglob("[!.]*") if file.is_file()]
        return Path(str(error.value).partition("put it in ")[2].removesuffix("."))

    loopback.cut_off = True
    refused("IncompleteRead")
    loopback.cut_off = False
    if name != "notmnist":  # It has no published checksum.
        loopback.files[path] = whole[::-1]
        refused("its checksum is wrong")
    del loopback.files[path]
    (refused("HTTP 404") / Path(path).name).write_bytes(whole)
    assert len(stream(name).train)


@pytest.mark.parametrize("name", NAMES)
def test_a_users_damaged_copy_is_named_and_left_alone(loopback, offered, tmp_path, name):
    folder = tmp_path / "downloads" / (name if len(offered[name]) > 1 else "")
    folder.mkdir(parents=True)
    file, half = folder / Path(offered[name][0]).name, loopback.files[offered[name][0]][:40]
    file.write_bytes(half)
    with pytest.raises(HidekitError, match=file.name):
        stream(name)
    assert file.read_bytes() == half


def test_a_split_ignores_the_order_of_the_archive_and_the_listing(
    loopback, offered, tmp_path, monkeypatch
):
    first = stream("imagenet-r")
    shutil.rmtree(tmp_path / "downloads" / "imagenet-r")
    shutil.unpack_archive(write(tmp_path / "r.tar", imagenet_r(-1)), "downloads")
    listing = Path.iterdir
    monkeypatch.setattr(Path, "iterdir", lambda path: sorted(listing(path), reverse=True))
    assert content(stream("imagenet-r")) == content(first)
    other = stream("imagenet-r", seed=1)
    assert other.classes != first.classes
    assert {i.key for i in other.test.images} == {i.key for i in first.test.images}


def write(file, data):
    file.write_bytes(data)
    return file


def test_cub_is_the_same_by_its_path(offered, tmp_path):
    named, downloads = content(stream("cub200")), tmp_path / "downloads"
    assert content(stream(downloads / "CUB_200_2011")) == content(stream(downloads)) == named
    with pytest.raises(HidekitError, match="Unpack any other archive"):
        stream(downloads / "CUB_200_2011.tgz")


def test_five_datasets_has_a_task_for_each_in_the_published_order(offered):
    found = stream("five-datasets", seed=3)
    assert found.task_sizes == [10] * 5
    sets = [name.partition("/")[0] for name in found.classes[::10]]
    assert sets == ["svhn", "mnist", "cifar10", "notmnist", "fashion-mnist"]
    assert stream("digits+mnist", classes_per_task=3).task_sizes == [3, 3]
    with pytest.raises(HidekitError, match="one task for each of its 5 data sets"):
        stream("five-datasets", tasks=10)


def test_classes_per_task_keeps_the_first_classes_to_arrive():
    assert stream("digits", classes_per_task=2).classes == stream("digits").classes[:4]
    with pytest.raises(HidekitError, match="needs 12 classes, but the data has 10"):
        stream("digits", classes_per_task=6)


def test_a_users_folder_comes_before_a_download_of_its_name(tmp_path):
    write_data(tmp_path / "mnist", "ab", 2, 2)
    assert sorted(stream("mnist").classes) == ["a", "b"]


@pytest.mark.skipif(not DEBIAN.is_dir(), reason="needs Debian's dataset-fashion-mnist")
def test_the_real_fashion_mnist(tmp_path):
    shutil.copytree(DEBIAN, tmp_path / "downloads" / "fashion-mnist")
    found = stream("fashion-mnist")
    assert found.train.labels.bincount().tolist() == [6000] * 10
    assert found.test.labels.bincount().tolist() == [1000] * 10


@pytest.mark.parametrize(
    ("head", "line", "encoding"),
    [
        ("data:\n", "- data/imagenet-r/{}\n", "utf-8"),
        ("label;path\n", "7;{}\n", "utf-8"),
        ("", "{} 7\r\n\r\n", "utf-8-sig"),
        ("path,label\r\n", '"C:\\my images\\{}",7\r\n,\r\n', "utf-8"),
    ],
)
def test_published_lists_set_the_split(offered, tmp_path, head, line, encoding):
    wanted = [f"n0{c}/art_{i}.jpg" for c in range(4) for i in (c, 9)]
    text = head + "".join(map(line.format, wanted))
    found = stream("imagenet-r", test_list=write(tmp_path / "list", text.encode(encoding)))
    assert sorted("/".join(Path(i.name).parts[-2:]) for i in found.test.images) == wanted
    assert len(found.train) == 32


def test_a_faulty_list_is_named(tiny, tmp_path):
    def split(text, other=None):
        return stream(tiny["data"], test_list=write(tmp_path / "list", text), train_list=other)

    faults = {
        b"plain/00.png": "could each be several images: plain/00.png",
        b"test/dog/00.png": "the data lacks: test/dog/00.png",
        b"plain": "names no image",
        "test/plain/00.png".encode("utf-16"): "not UTF-8",
        b"test/plain/00.png": "These classes have no test images",
    }
    for text, message in faults.items():
        with pytest.raises(HidekitError, match=message):
            split(text)
    with pytest.raises(HidekitError, match=r"both name .*00\.png"):
        split(b"test/plain/00.png", tmp_path / "list")
    with pytest.raises(HidekitError, match="Could not read the list"):
        stream(tiny["data"], test_list="absent.txt")


def test_photographs_are_decoded_in_workers_and_not_all_held(offered, monkeypatch):
    found, decode = stream("imagenet-r"), images.Image.decode
    decoded, alive, threads = [], [], set()

    def spy(image):
        array = decode(image)
        decoded.append(weakref.ref(array))
        alive.append(sum(ref() is not None for ref in decoded))
        threads.add(threading.current_thread())
        return array

    monkeypatch.setattr(images.Image, "decode", spy)
    monkeypatch.setattr("hidekit.data.pixels._SMALL", 0)  # Tiny images are held as they are.
    found.check_images()
    assert stack(found.train.images, 8).shape == (32, 3, 8, 8)
    assert len(decoded) == 40 + 32
    assert max(alive) <= torch.get_num_threads()
    assert threading.main_thread() not in threads


def test_imagenet_100_is_the_first_hundred_classes_of_the_users_copy(tmp_path):
    folder = tmp_path / "downloads" / "imagenet"
    with pytest.raises(HidekitError, match=f"needs registration.*{folder}"):
        stream("imagenet100")
    names = [f"n0{1440764 + i}" for i in range(99)] + ["n01855672", "n01860187"]
    for name in names:
        for split, count in (("train", 2), ("val", 1)):
            (folder / split / name).mkdir(parents=True)
            for row in range(count):
                (folder / split / name / f"{row}.JPEG").write_bytes(picture(0, row))
    found = stream("imagenet100", tasks=11, first_task=50)
    assert sorted(found.classes) == names[:100]
    assert (len(found.train), len(found.test), found.task_sizes) == (200, 100, [50] + [5] * 10)
    (folder / "train" / names[0]).rename(folder / "moved")
    with pytest.raises(HidekitError, match="holds another subset"):
        stream("imagenet100")


def test_pacs_is_the_users_copy_domain_by_domain(tmp_path):
    folder, domains = (
        tmp_path / "downloads" / "PACS",
        ["art_painting", "cartoon", "photo", "sketch"],
    )
    with pytest.raises(HidekitError, match=f"put your copy.*{folder}"):
        stream("pacs")
    for index, domain in enumerate(domains):
        for pattern, name in enumerate(("dog", "horse")):
            write_class(folder / domain / name, pattern, 5, seed=index)
    found = load_stream(configure("laptop", data="pacs", shuffle_classes=False))
    assert (found.domains, found.classes) == (domains, ["dog", "horse"] * 4)
    assert (len(found.train), len(found.test)) == (32, 8)
