"""Downloads from a server on loopback, and the hub's errors."""

import hashlib
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
from huggingface_hub import errors

from hidekit import HidekitError
from hidekit.core import downloads


def test_a_download_is_retried_then_taken_from_its_second_source(loopback, monkeypatch, capsys):
    monkeypatch.setattr(downloads, "RETRIES", 1)
    loopback.files["/second/a.bin"], md5 = b"content", hashlib.md5(b"content").hexdigest()
    file = downloads.Published(f"{loopback.url}/first/a.bin", md5, f"{loopback.url}/second/", 170)
    assert downloads.fetch("A", file).read_bytes() == b"content"
    paths, agents = zip(*loopback.asked, strict=True)
    assert paths == ("/first/a.bin", "/first/a.bin", "/second/a.bin")
    assert all(agent.startswith("hidekit/") for agent in agents)
    assert "Downloading a.bin of A: 170 MB, about 1 min" in capsys.readouterr().err


def test_two_callers_share_one_download(loopback):
    loopback.files["/a.bin"], file = bytes(2**22), downloads.Published(f"{loopback.url}/a.bin")
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(downloads.fetch, "AA", [file, file])
    assert first == second
    assert len(loopback.asked) == 1


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated"),
        (errors.RepositoryNotFoundError, "has no model some/vit"),
        (errors.RemoteEntryNotFoundError, "has no config.json"),
        (errors.HfHubHTTPError, "HTTP 503"),
    ],
)
def test_the_hubs_refusal_is_reported_as_what_it_is(monkeypatch, kind, message):
    error = kind("refused", response=Mock(status_code=503, headers={}))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", Mock(side_effect=error))
    with pytest.raises(HidekitError, match=message):
        downloads.from_hub("some/vit", "config.json")


def test_the_bar_takes_what_every_allowed_hub_gives_it(monkeypatch, capsys):
    def download(*_, tqdm_class, **__):  # As huggingface_hub 1.1 to 1.9 make their bar.
        with tqdm_class(total=7, desc="config.json", name="huggingface_hub.http_get") as bar:
            bar.update(7)
        return "config.json"

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert downloads.from_hub("some/vit", "config.json").name == "config.json"
    assert "config.json: 100%" in capsys.readouterr().err
