"""Files of named tensors. Each carries checksums, so that damage never passes for numbers."""

import json
import zlib
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file
from torch import Tensor

from hidekit.core.errors import HidekitError
from hidekit.core.files import replacing

State = dict[str, Tensor]


class Damaged(HidekitError):
    """The file is missing, cut off or altered."""


def save(file: Path, state: State, **notes: Any) -> None:
    """Write the tensors, with `notes` as JSON, all or nothing."""
    # As arrays they are not copied, even where two share memory. Statistics can be gigabytes.
    arrays = {name: tensor.detach().cpu().contiguous().numpy() for name, tensor in state.items()}
    metadata = {key: json.dumps(value) for key, value in notes.items()}
    checksums = {name: _checksum(part) for name, part in (arrays | metadata).items()}
    with replacing(file) as partial:
        try:
            save_file(arrays, partial, metadata | {"checksums": json.dumps(checksums)})
        except SafetensorError as error:
            raise HidekitError(f"{file} could not be written: {error}") from error


def load(file: Path, only: str = "") -> tuple[State, dict[str, Any]]:
    """The tensors whose names start with `only`, and the notes. Old files lack checksums."""
    try:
        with safe_open(file, "pt") as saved:
            metadata = saved.metadata() or {}
            names = filter(lambda name: name.startswith(only), saved.keys())
            # Copies: a mapped file could not be replaced on Windows.
            state = {name: saved.get_tensor(name).clone() for name in names}
        if checksums := json.loads(metadata.pop("checksums", "{}")):
            arrays = {name: tensor.numpy() for name, tensor in state.items()}
            for name, part in (arrays | metadata).items():
                if _checksum(part) != checksums.get(name):
                    raise ValueError(f"{name} has changed")
        return state, {key: json.loads(value) for key, value in metadata.items()}
    except (SafetensorError, FileNotFoundError, ValueError) as error:
        raise Damaged(f"{file} is missing or damaged; delete its folder and run again.") from error


def _checksum(part: Any) -> int:
    return zlib.crc32(part.encode() if isinstance(part, str) else part.reshape(-1).view("uint8"))
