"""Inputs that could give a believable wrong result, or an error that hides its cause."""

import json
import shutil
import unicodedata
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import flags, tiny_vit, write_backbone, write_class, write_data
from PIL import Image
from safetensors.torch import save_file
from typer.testing import CliRunner

import hidekit
from hidekit import HidekitError, figures, probes
from hidekit.backbone import weights
from hidekit.cli import commands as cli
from hidekit.core import files, progress
from hidekit.data.division import load_stream
from hidekit.data.images import Image as Handle
from hidekit.runs import store
from hidekit.runs.config import configure

RAMP = np.arange(256, dtype=np.uint8).reshape(16, 16)
NAMES = ["a", "b", "café"]


@pytest.fixture
def mine(tiny, tmp_path):
    """Inputs that a test may change."""
    data, vit = shutil.copytree(tiny["data"], tmp_path / "data"), write_backbone(tmp_path / "vit")
    return tiny | {"data": data, "backbone": vit, "method": "ncm"}


def stream(path, **settings):
    return load_stream(configure(data=path, tasks=1, shuffle_classes=False, **settings))


def command(*words):
    return CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)


def zero_the_middle(file):
    content = bytearray(file.read_bytes())
    content[-len(content) // 3 : -len(content) // 3 + 256] = bytes(256)
    assert content != file.read_bytes()
    file.write_bytes(content)


@pytest.mark.parametrize(
    "edit", [{"pretrained_cfg": {"mean": [0, 0, 0]}}, {"model_args": {"num_heads": 4}}], ids=str
)
def test_an_edited_backbone_configuration_is_refused(mine, edit):
    run, file = hidekit.run(**mine), mine["backbone"] / "config.json"
    old = json.loads(file.read_text())
    file.write_text(json.dumps(old | {key: old.get(key, {}) | new for key, new in edit.items()}))
    with pytest.raises(HidekitError, match=r"configuration of .* are not those of this run"):
        hidekit.load(run.folder).predict(mine["data"])
    assert hidekit.run(**mine).folder != run.folder


def test_an_image_replaced_during_a_run_never_reaches_the_bank(mine, trained):
    file = mine["data"] / "test" / "plain" / "00.png"
    clean = file.read_bytes()

    def replace(stage, done):
        if stage == "features":
            Image.new("RGB", (16, 16)).save(file)

    with (
        progress.listening(replace),
        pytest.raises(HidekitError, match="changed while it was in use"),
    ):
        hidekit.run(**mine)
    file.write_bytes(clean)
    assert probes.predictions(hidekit.run(**mine), True)["confidence"].equals(
        probes.predictions(trained.vary(method="ncm"), True)["confidence"]
    )


def test_altered_bytes_are_recomputed_in_a_bank_and_reported_in_a_model(mine, tmp_path):
    run = hidekit.run(**mine)
    expected = probes.predictions(run, details=True)
    for file in tmp_path.glob("runs/.bank/*/*/*.safetensors"):
        zero_the_middle(file)
    assert probes.predictions(hidekit.load(run.folder), details=True).equals(expected)
    zero_the_middle(run.folder / store.MODEL)
    with pytest.raises(HidekitError, match="damaged"):
        hidekit.load(run.folder).predict(mine["data"])


def test_a_bare_timm_name_is_recorded_with_its_tag(mine, monkeypatch, tmp_path):
    import timm

    name, asked = "test_vit", []
    save_file(timm.create_model(name).state_dict(), tmp_path / "hub.safetensors")
    monkeypatch.setattr(
        weights, "from_hub", lambda repo, *_: asked.append(repo) or tmp_path / "hub.safetensors"
    )
    run = hidekit.run(**mine | {"backbone": name})
    assert f"timm/{run.record['timm_name']}" == asked[0] == "timm/test_vit.r160_in1k"


def test_moved_inputs_can_be_given_and_other_content_is_refused(mine, tmp_path):
    run = hidekit.run(**mine)
    labels = probes.predictions(run)["predicted"]
    data, vit = (mine[key].rename(tmp_path / f"moved-{key}") for key in ("data", "backbone"))
    with pytest.raises(HidekitError, match="load it with backbone="):
        hidekit.load(run.folder).predict(data)
    assert probes.predictions(hidekit.load(run.folder, backbone=vit, data=data))[
        "predicted"
    ].equals(labels)
    printed = command(
        "predict", run.folder, data / "test", "--backbone", vit, "--data", data, "--json"
    )
    assert sorted(row["label"] for row in json.loads(printed.stdout)) == sorted(labels)
    others = {
        "backbone": write_backbone(tmp_path / "other", 1),
        "data": write_data(tmp_path / "x", "abcdef"),
    }
    for key, other in others.items():
        with pytest.raises(HidekitError, match="not those of this run"):
            hidekit.load(run.folder, **{key: other})


def test_deep_images_are_read_as_a_viewer_shows_them(tmp_path):
    for bits in (12, 16):
        values = np.round(RAMP / 255 * (2**bits - 1)).astype(">u2")
        (tmp_path / f"{bits}.pgm").write_bytes(b"P5 16 16 %d\n" % (2**bits - 1) + values.tobytes())
    Image.fromarray(RAMP.astype(np.int32)).save("int.tif")
    Image.fromarray((RAMP / 255).astype(np.float32)).save("float.tif")
    Image.fromarray(RAMP.astype(np.uint16) * 257).save("16.png")
    for name in ("12.pgm", "16.pgm", "int.tif", "float.tif", "16.png"):
        found = Handle.from_file(tmp_path / name).decode()
        np.testing.assert_allclose(found[..., 0], RAMP, atol=1, err_msg=name)
    for values in (RAMP.astype(np.int32) * 999, RAMP.astype(np.float32) - 0.5):
        Image.fromarray(values).save("unclear.tif")
        with pytest.raises(HidekitError, match=r"unclear\.tif .* white is ambiguous"):
            Handle.from_file(tmp_path / "unclear.tif").decode()


def test_phones_formats_are_read_and_the_rest_is_counted(mine):
    folder, picture = mine["data"] / "train" / "plain", Image.new("RGB", (16, 16), (200, 40, 90))
    for suffix, kind in (("avif", "AVIF"), ("jfif", "JPEG"), ("HEIC", "HEIF")):
        picture.save(folder / f"x.{suffix}", kind)
        np.testing.assert_allclose(
            Handle.from_file(folder / f"x.{suffix}").decode(), picture, atol=6
        )
    for name in ("a.CR2", "b.cr2", "c.mov"):
        (folder / name).write_bytes(b"raw")
    with pytest.warns(UserWarning, match=r"Skipped in .*: 2 \.cr2, 1 \.mov"):
        run = hidekit.run(**mine)
    assert (run.record["n_train"], run.record["skipped"]) == (75, {".cr2": 2, ".mov": 1})
    assert "2 .cr2" in repr(run)


def test_bad_exif_hides_no_picture(tmp_path):
    def entry(tag, kind, count, value):
        return np.array([tag, kind], "<u2").tobytes() + np.array(count, "<u4").tobytes() + value

    tags = (
        entry(0x112, 3, 1, b"\6\0\0\0")
        + entry(0x11A, 2, 3, b"72\0\0")
        + entry(0x128, 3, 1, b"\2\0\0\0")
    )
    picture = Image.new("RGB", (8, 4), "red")
    picture.save("turned.jpg", exif=b"Exif\0\0II*\0\x08\0\0\0\3\0" + tags + bytes(4))
    assert Handle.from_file(tmp_path / "turned.jpg").decode().shape == (8, 4, 3)
    for name in ("junk.png", "junk.webp"):
        picture.save(name, exif=b"Exif\0\0 not EXIF at all", lossless=True)
        np.testing.assert_array_equal(Handle.from_file(tmp_path / name).decode(), picture)


@pytest.mark.parametrize(
    "names",
    [
        ("training", "testing"),
        ("train", "eval"),
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
    ],
)
def test_splits_under_other_names_are_splits(tmp_path, names):
    clean, other = (write_data(tmp_path / name, NAMES, 4, 2) for name in ("clean", "other"))
    for split, name in zip(("train", "test"), names, strict=True):
        shutil.move(shutil.move(other / split, tmp_path / "held"), other / name)
    ours, expected = stream(other), stream(clean)
    assert ours.classes == NAMES
    assert (ours.train.digest, ours.test.digest) == (expected.train.digest, expected.test.digest)


def test_domains_are_not_learned_as_classes(tmp_path):
    for domain in ("photo", "sketch"):
        for pattern, name in enumerate(NAMES):
            write_class(tmp_path / "data" / domain / name, pattern, 3)
    with pytest.raises(HidekitError, match=r"ambiguous.*scenario=domain"):
        stream(tmp_path / "data")


def test_links_thumbnails_and_twin_names(tmp_path):
    data = write_data(tmp_path / "data", NAMES, 4, 2)
    expected, inside = stream(data).train.digest, data / "train" / "a"
    (inside / "up").symlink_to("..")
    for folder in (inside / "@eaDir" / "00.png", data / "train" / "@eaDir"):
        write_class(folder, 9, 2)
    assert stream(data).train.digest == expected
    (inside / "gone.png").symlink_to("nowhere.png")
    with pytest.raises(HidekitError, match=r"gone\.png is a broken link to nowhere\.png"):
        stream(data)
    (inside / "gone.png").unlink()
    write_class(data / "train" / unicodedata.normalize("NFD", "café"), 2, 2)
    with pytest.raises(HidekitError, match="two folders named café"):
        stream(data)


@pytest.mark.parametrize("kind", ["no UTF-8 flag", "backslashes"])
def test_a_zip_is_its_folder_for_run_and_predict(mine, tmp_path, monkeypatch, kind):
    with monkeypatch.context() as patch, zipfile.ZipFile("data.zip", "w") as archive:
        if kind == "no UTF-8 flag":
            patch.setattr(
                zipfile.ZipInfo, "_encodeFilenameFlags", lambda i: (i.filename.encode(), 0)
            )
        for file in mine["data"].rglob("*.png"):
            name = str(file.relative_to(tmp_path))
            archive.writestr(
                name.replace("/", "\\") if kind == "backslashes" else name, file.read_bytes()
            )
        archive.close()
    run = hidekit.run(**mine)
    assert hidekit.run(**mine | {"data": "data.zip"}).folder == run.folder
    assert run.predict("data.zip")["label"].equals(run.predict(mine["data"])["label"])


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("label,path", "{label},{path}"),
        ('"","path","label"', '"{row}","{path}","{label}"'),
        ('"path"\t"label"', '"{path}"\t"{label}"'),
        ("\ufefflabel;path", "{label};{path}"),
    ],
)
def test_a_list_in_any_usual_layout(tmp_path, head, line):
    data = write_data(tmp_path / "data", NAMES, 4, 2)
    rows = [line.format(row=i, label=n, path=f"train/{n}/01.png") for i, n in enumerate(NAMES, 1)]
    (tmp_path / "list.csv").write_text("\r\n".join([head, *rows]))
    found = stream(data, test_list="list.csv").test.images
    assert [image.name for image in found] == [str(data / "train" / n / "01.png") for n in NAMES]


@pytest.mark.parametrize("suffix", [".pth", ".safetensors"])
@pytest.mark.parametrize("prefix", ["", "_orig_mod.", "model.", "module._orig_mod.model."])
@pytest.mark.parametrize("mae", [False, True])
def test_a_wrapped_checkpoint_gives_timms_features(tiny, tmp_path, suffix, prefix, mae):
    vit = tiny_vit(embed_dim=64, num_heads=1, init_values=None)
    extra = {"mask_token": torch.zeros(1, 1, 8), "decoder_blocks.0.norm1.weight": torch.ones(8)}
    state = {
        prefix + key: value for key, value in (vit.state_dict() | (extra if mae else {})).items()
    }
    file = tmp_path / f"saved{suffix}"
    torch.save({"model_state_dict": state, "epoch": 3}, file) if suffix == ".pth" else save_file(
        state, file
    )
    bank, pixels = (
        hidekit.backbone.bank.Bank(configure(**tiny | {"backbone": file}, normalise="none")),
        torch.rand(2, 3, 16, 16),
    )
    torch.testing.assert_close(bank.backbone(255 * pixels), vit(pixels), atol=1e-4, rtol=0)


def test_a_vit_without_a_class_token_shows_no_patch_in_its_place(tiny, tmp_path):
    vit = write_backbone(tmp_path / "vit", class_token=False, global_pool="avg")
    run = hidekit.run(**tiny | {"backbone": vit, "epochs": 1})
    for probe in (probes.cka_by_block, lambda run: probes.inspect_image(run, 0)):
        with pytest.raises(HidekitError, match=r"class token, and .* has none"):
            probe(run)


@pytest.mark.parametrize(
    "key", ["lr", "prompt_length", "rank", "pool_size", "projection", "image_size"]
)
def test_a_huge_setting_is_refused_at_once_with_its_limit(key):
    with pytest.raises(HidekitError, match=f"{key} must be at most"):
        configure(**{key: 1e300 if key == "lr" else 10**7})


def test_a_place_that_cannot_be_written_is_named(mine, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(HidekitError, match="file is a file, not a folder"):
        hidekit.run(**mine, out="file")
    run = hidekit.run(**mine)

    def refuse(*_, **__):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(files.Path, "touch", refuse)
    monkeypatch.setattr(files.FileLock, "acquire", refuse)
    with pytest.raises(HidekitError, match=r"Could not write in .*: Read-only file system"):
        hidekit.run(**mine, seed=1)
    assert json.loads(command("run", "--json", *flags(mine)).stdout)["faa"] == run.faa


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (figures.comparison, "dict of names and runs"),
        (figures.embedding_plot, "data frame that probes.embeddings gives"),
        (
            lambda run: probes.old_prompt_attention(run.record),
            "data frame that component_attention",
        ),
        (lambda run: probes.cka(*[np.eye(9)[:, :1] * [3, 1]] * 2, unbiased=True), "undefined"),
    ],
)
def test_a_wrong_argument_is_named(trained, call, message):
    with pytest.raises(HidekitError, match=message):
        call(trained)


def test_flat_arrays_are_one_stage_of_task_identity():
    assert probes.task_identity([0, 0, 1, 1], np.array([0, 1, 1, 1]))["task_accuracy"].tolist() == [
        75
    ]


def test_umap_places_a_point_opposite_all_others():
    features = np.vstack([np.linspace(1, 2, 19)[:, None] * [1.0, 0], [[-1, 0]]])
    assert np.isfinite(probes.embed(features, "umap")).all()


def test_a_sweeps_csv_holds_no_live_formula(mine):
    with pytest.raises(HidekitError, match="failed"):
        command("sweep", *flags(mine | {"backbone": "=1+1"}), "--csv", "out.csv")
    assert pd.read_csv("out.csv")["backbone"].tolist() == ["'=1+1"]
