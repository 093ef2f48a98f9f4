import hashlib
import io
import pickle
import shutil
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from helpers import SHARED, needs_shared, write_class, write_data
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import hidekit
from hidekit import HidekitError
from hidekit.core.hardware import generator
from hidekit.data import cifar
from hidekit.data.arrays import as_images
from hidekit.data.division import divide, load_stream
from hidekit.data.pixels import square_crops, warp
from hidekit.runs.config import configure


def stream(data, scale="demo", **settings):
    return load_stream(configure(scale, data=data, **{"tasks": 2} | settings))


def keys(split):
    return {image.key for image in split.images}


def content(of):
    return of.classes, of.train.digest, of.test.digest


def test_digits_follow_the_seed_and_the_limits():
    one, again, other = (stream("digits", tasks=5, seed=seed) for seed in (0, 0, 1))
    assert content(one) == content(again)
    assert one.classes != other.classes
    assert (one.task_sizes, len(one.train), len(one.test)) == ([2] * 5, 400, 200)
    assert keys(one.test) == keys(other.test)
    assert not keys(one.train) & keys(one.test)


@pytest.mark.parametrize("limit", [5, None])
def test_validation_images_are_neither_training_nor_test_images(tiny, limit):
    final = stream(tiny["data"], train_per_class=limit)
    tuning = stream(tiny["data"], train_per_class=limit, split="validation")
    assert len(tuning.test) >= 12
    assert not keys(tuning.test) & (keys(final.test) | keys(tuning.train))


@given(st.integers(2, 200), st.data())
def test_every_class_gets_one_task(classes, data):
    tasks = data.draw(st.integers(2, classes))
    first = data.draw(st.integers(1, classes - tasks + 1))
    even, large = divide(classes, tasks), divide(classes, tasks, first)
    assert (sum(even), len(even)) == (sum(large), len(large)) == (classes, tasks)
    assert max(even) - min(even) <= 1
    assert large[0] == first
    assert min(large) >= 1


def test_a_scale_never_limits_the_users_own_folder(tmp_path):
    data = write_data(tmp_path / "data", "ab", train=55, test=22)
    assert (len(stream(data, "laptop").train), len(stream(data, "laptop").test)) == (110, 44)
    assert len(stream(data, "laptop", train_per_class=3).train) == 6


def test_a_wrapped_zip_with_clutter_equals_the_clean_folder(tmp_path):
    clean = write_data(tmp_path / "clean", ["café", "train", "b"], 3, 2)
    messy = shutil.copytree(clean, tmp_path / "outer" / "photos")
    (messy / "train" / "b" / "00.png").rename(messy / "train" / "b" / "00.PNG")
    (messy / "test" / "café").rename(messy / "test" / "cafe\u0301")
    (messy / "test").rename(messy / "Val")
    for name in (".DS_Store", "train/b/._01.png", "train/b/Thumbs.db", "train/notes.txt"):
        (messy / name).write_text("clutter")
    write_class(messy / "train" / ".ipynb_checkpoints", 0, 1)
    write_class(tmp_path / "outer" / "__MACOSX", 0, 1)
    archive = shutil.make_archive("photos", "zip", tmp_path / "outer")
    assert content(stream(archive)) == content(stream(messy)) == content(stream(clean))


def test_a_folder_of_classes_holds_out_a_fifth(tmp_path):
    found = stream(write_data(tmp_path, ["train", "test", "x"], train=10) / "train")
    assert (sorted(found.classes), len(found.train), len(found.test)) == (
        ["test", "train", "x"],
        24,
        6,
    )


def test_bad_folders_are_named(tmp_path):
    data = write_data(tmp_path / "data", "abc", 2, 2)
    with pytest.raises(HidekitError, match="4 tasks need at least 4 classes, but the data has 3"):
        stream(data, tasks=4)
    for name in ("one.png", "two.jpg"):
        (data / "train" / "a" / name).write_text("not an image")
    with pytest.raises(HidekitError, match=r"one\.png is not a readable.*two\.jpg is not"):
        stream(data).check_images()
    (data / "train" / "empty").mkdir()
    shutil.rmtree(data / "test" / "b")
    every_fault = r"training images: empty.*test images: b, empty.*9 tasks need.*one\.png.*two\.jpg"
    with pytest.raises(HidekitError, match=every_fault):
        stream(data, tasks=9)
    (tmp_path / "cut.zip").write_bytes(b"PK\3\4")
    with pytest.raises(HidekitError, match="intact zip"):
        stream(tmp_path / "cut.zip")


def test_a_copy_of_a_training_image_among_the_test_images_gets_a_warning(tiny, tmp_path):
    data = shutil.copytree(tiny["data"], tmp_path / "data")
    shutil.copy(data / "train" / "plain" / "03.png", data / "test" / "plain" / "again.png")
    for _ in ("trained", "found again"):
        with pytest.warns(UserWarning, match=r"1 of 73 test images .*again\.png = .*03\.png"):
            run = hidekit.run(**tiny | {"data": data, "method": "ncm"})
    assert run.record["copies"]["count"] == 1
    assert "1 of 73 test images" in repr(hidekit.load(run.folder))


def test_a_huge_image_is_refused_by_its_header(tmp_path):
    (tmp_path / "huge.pgm").write_bytes(b"P5 14000 13000 255 ")
    with pytest.raises(HidekitError, match=r"huge\.pgm .*exceeds limit of 178956970 pixels"):
        as_images(tmp_path)[0].decode()


@pytest.mark.parametrize(
    ("count", "stated", "message"),
    [
        (1, {"file_size": 3 * 10**9}, r"a/0\.png would exceed 2 GB"),
        (600, {"file_size": 10**9}, "would unpack to 600 GB"),
        (1, {"flag_bits": 1}, "needs a password"),
    ],
)
def test_a_zip_is_refused_by_what_its_directory_states(count, stated, message):
    with zipfile.ZipFile("photos.zip", "w") as archive:
        for index in range(count):
            archive.writestr(f"a/{index}.png", b"")
            for name, value in stated.items():
                setattr(archive.filelist[-1], name, value)
    with pytest.raises(HidekitError, match=message):
        stream("photos.zip")


def test_a_zip_writes_nothing_whatever_its_names(tiny, tmp_path):
    (tmp_path / "inner").mkdir()
    archive = shutil.make_archive(tmp_path / "inner" / "photos", "zip", tiny["data"])
    with zipfile.ZipFile(archive, "a") as file:
        file.writestr("../escaped.png", b"")
    assert content(stream(archive)) == content(stream(tiny["data"]))
    assert [path.name for path in tmp_path.rglob("*")] == ["inner", "photos.zip"]


@needs_shared
def test_real_files_of_every_kind_decode_and_turn_upright(tmp_path):
    shutil.unpack_archive(SHARED / "data" / "image-formats.zip", tmp_path)
    for image in as_images(tmp_path / "pngsuite"):
        assert image.decode().shape == (32, 32, 3)
        assert image.decode().std() > 10, image.name
    for prefix in {file.name.split("_")[0] for file in tmp_path.glob("exif/*.jpg")}:
        images = as_images([*tmp_path.glob(f"exif/{prefix}*")])
        first, *turned = (image.pixels(16).float() for image in images)
        assert max((first - other).abs().mean() for other in turned) < 3


def test_images_decode_as_a_viewer_shows_them(tmp_path):
    grey = np.arange(24, dtype=np.uint8).reshape(4, 6) * 10
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save("rotated.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    Image.fromarray(grey).convert("P").save("palette.gif")
    Image.fromarray(grey).convert("CMYK").save("print.tif")
    for image in as_images(tmp_path):
        assert np.array_equal(image.decode(), np.dstack([grey] * 3)), image.name
    assert as_images(Image.new("RGBA", (2, 2)))[0].decode().min() == 255


def test_each_image_gets_its_own_crop_and_flip():
    ramp = torch.arange(16, dtype=torch.uint8).expand(40, 3, 16, 16)
    rows = warp(ramp, square_crops(40, 0.5, True, generator(0)))[:, 0, 0]
    spans = rows[:, -1] - rows[:, 0]
    assert len(spans.unique()) == 40
    assert 10 < (spans < 0).sum() < 30
    assert 7.4 < spans.abs().min() < spans.abs().max() <= 15
    assert (warp(ramp, square_crops(40, 0.5, False, generator(0))).diff() >= 0).all()


def cifar_archive(extra=None):
    """Two classes in the official layout. Image i has the red value i, and green and blue 0."""
    parts = {"meta": {"fine_label_names": ["apple", "bee"]} | (extra or {})}
    for name, count in (("train", 8), ("test", 4)):
        data = np.zeros((count, 3072), np.uint8)
        data[:, :1024] = np.arange(count)[:, None]
        files = [f"{count - row}.png" for row in range(count)]
        parts[name] = {"data": data, "fine_labels": [0, 1] * (count // 2), "filenames": files}
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, part in parts.items():
            member, body = tarfile.TarInfo(f"cifar-100-python/{name}"), pickle.dumps(part, 2)
            member.size = len(body)
            archive.addfile(member, io.BytesIO(body))
    return file.getvalue()


@pytest.fixture
def served(tmp_path, loopback, monkeypatch):
    """A copy of the file that the server offers as CIFAR-100."""
    file = tmp_path / "served.tar.gz"
    file.write_bytes(loopback.files.setdefault("/cifar.tar.gz", cifar_archive()))
    monkeypatch.setattr(cifar, "URL", f"{loopback.url}/cifar.tar.gz")
    monkeypatch.setattr(cifar, "MIRROR", "")
    monkeypatch.setattr(cifar, "MD5", hashlib.md5(file.read_bytes()).hexdigest())
    return file


def test_cifar_is_the_same_downloaded_archived_or_unpacked(served, loopback, tmp_path):
    options = {"train_per_class": 2, "shuffle_classes": False}
    downloaded = stream("cifar100", **options)
    colours = [image.decode()[0, 0].tolist() for image in downloaded.train.images]
    assert colours == [[6, 0, 0], [4, 0, 0], [7, 0, 0], [5, 0, 0]]  # By file name.
    shutil.unpack_archive(served, tmp_path / "unpacked")
    for path in (served, tmp_path / "unpacked", tmp_path / "unpacked" / "cifar-100-python"):
        assert content(stream(path, **options)) == content(downloaded)
    loopback.files.clear()
    assert content(stream("cifar100", **options)) == content(downloaded)


def test_a_bad_download_is_not_kept_and_says_what_to_fetch(served, loopback, tmp_path):
    served.write_bytes(served.read_bytes()[:200])
    loopback.files["/cifar.tar.gz"] = served.read_bytes()
    with pytest.raises(HidekitError, match=r"checksum is wrong\)\. Fetch http.* and put it in"):
        stream("cifar100")
    with pytest.raises(HidekitError, match="not an intact copy"):
        stream(served)
    loopback.cut_off = True
    with pytest.raises(HidekitError, match="IncompleteRead"):
        stream("cifar100")
    assert not list((tmp_path / "downloads").glob("[!.]*"))


def test_an_archive_may_hold_only_arrays(tmp_path):
    (tmp_path / "other.tar.gz").write_bytes(cifar_archive({"extra": zipfile.ZipInfo()}))
    with pytest.raises(HidekitError, match=r"asks for zipfile\.ZipInfo"):
        stream(tmp_path / "other.tar.gz")


@needs_shared
def test_the_real_cifar_subset():
    found = stream(SHARED / "data" / "cifar100-subset.zip", "laptop", tasks=10)
    assert (len(found.classes), len(found.train), len(found.test)) == (100, 5000, 2000)
    assert found.train.images[0].decode().shape == (32, 32, 3)


def test_a_missing_folder_is_named_with_the_place_that_was_searched(tmp_path):
    with pytest.raises(HidekitError, match=f"nothing at {tmp_path / 'photos'}"):
        stream("photos")
