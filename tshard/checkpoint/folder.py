"""A checkpoint's folder: making a save take effect in one step, and finding damage before a load.

It is an ordinary torch.distributed.checkpoint. Each save writes its data to a new subfolder, and
takes effect when `.metadata`, which points there, is replaced. That file holds each data file's
CRC-32, and ends with its own, after the pickle where torch's reader does not look.
"""

from __future__ import annotations

import dataclasses
import io
import pickle
import re
import shutil
import zipfile
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tshard.checkpoint import job, pickles
from tshard.checkpoint.job import CheckpointError
from tshard.parallel.wrappers import by_plain_name, plain_name

Index = Any  # Torch's Metadata, with attributes that differ between versions.

_INDEX = ".metadata"
_DATA_FOLDER = re.compile(r"tshard-data-(\d+)")
_MARK = b"\ntshard crc32 "
_CHECKSUMS = "tshard_crc32"


def data_folders(path: Path) -> dict[int, Path]:
    found = ((_DATA_FOLDER.fullmatch(entry.name), entry) for entry in path.iterdir())
    return {int(match[1]): entry for match, entry in found if match}


def remove_unused_data(path: Path) -> None:
    """What failed saves and replaced ones have left. A damaged index might still need it."""
    try:
        pieces = _parse(path / _INDEX).storage_data.values() if (path / _INDEX).exists() else ()
    except CheckpointError:
        return
    used = {Path(piece.relative_path).parts[0] for piece in pieces}
    for data in data_folders(path).values():
        if data.name not in used:
            shutil.rmtree(data, ignore_errors=True)  # Whatever stays goes with the next save.


def own_checksums(data: Path) -> dict[str, int]:
    """Of the files that this rank has just written."""
    return {f"{data.name}/{f.name}": _checksum(f) for f in data.glob(f"__{job.rank()}_*.distcp")}


def _checksum(file: Path) -> int:
    total = 0
    with file.open("rb") as stream:
        for block in iter(partial(stream.read, 1 << 20), b""):
            total = zlib.crc32(block, total)
    return total


def commit(data: Path, checksums: dict[str, int]) -> None:
    index = read_index(data)  # This also shows that all ranks wrote to one folder.
    index.storage_meta.checkpoint_id = None  # It would record the path.
    for stored in index.storage_data.values():
        stored.relative_path = f"{data.name}/{stored.relative_path}"
    setattr(index, _CHECKSUMS, checksums)
    pickled = pickle.dumps(index)
    (data / _INDEX).write_bytes(pickled + _MARK + b"%08x" % zlib.crc32(pickled))
    for written in (data / _INDEX, data, data.parent):
        job.flush(written)
    (data / _INDEX).replace(data.parent / _INDEX)
    job.flush(data.parent)


def _parse(file: Path, weights_only: bool = True) -> Index:
    content = file.read_bytes()
    pickled, ending = content[: -len(_MARK) - 8], content[-len(_MARK) - 8 :]
    if ending.startswith(_MARK) and ending != _MARK + b"%08x" % zlib.crc32(pickled):
        raise CheckpointError(f"{file} is damaged: its checksum does not match")
    try:
        index = pickles.load_index(content, weights_only)
        for piece in index.storage_data.values():
            Path(piece.relative_path), piece.offset + piece.length
    except pickles.Refused:
        raise
    except Exception as error:  # Unpickling can raise anything.
        raise CheckpointError(f"{file} is damaged ({error!r})") from error
    return index


def read_index(path: Path, weights_only: bool = True) -> Index:
    """Torch's metadata, once the files that it points to are known to be all there."""
    if not (path / _INDEX).is_file():
        raise CheckpointError(f"{path / _INDEX} does not exist, so no save has finished there")
    index = _parse(path / _INDEX, weights_only)
    ends = [
        (piece.relative_path, piece.offset + piece.length) for piece in index.storage_data.values()
    ]
    for name, needed in dict(sorted(ends)).items():
        if not (path / name).is_file():
            raise CheckpointError(f"{path / name} is missing; all ranks must see one folder")
        if (size := (path / name).stat().st_size) < needed:
            raise CheckpointError(f"{path / name} is truncated: {size} of {needed} bytes")
    return index


def use_plain_names(index: Index) -> None:
    """Drop wrappers' names from an index in memory. Format 1 stored them."""
    if all(plain_name(key) == key for key in index.state_dict_metadata):
        return
    index.state_dict_metadata = by_plain_name(index.state_dict_metadata)
    index.planner_data = {
        plain_name(key): tuple(plain_name(part) if isinstance(part, str) else part for part in path)
        for key, path in (index.planner_data or {}).items()
    }
    index.storage_data = {
        dataclasses.replace(place, fqn=plain_name(place.fqn)): piece
        for place, piece in index.storage_data.items()
    }


def verify_own_share(path: Path, index: Index) -> None:
    """Between them the ranks read every file once, and keep nothing."""
    by_file: dict[str, list[Any]] = {}
    for piece in index.storage_data.values():
        by_file.setdefault(piece.relative_path, []).append(piece)
    checksums = getattr(index, _CHECKSUMS, {})
    for name in sorted(by_file)[job.rank() :: job.size()]:
        if name not in checksums:
            _verify_pieces(path / name, by_file[name])
        elif _checksum(path / name) != checksums[name]:
            raise CheckpointError(f"{path / name} is damaged: its checksum does not match")


def _verify_pieces(file: Path, pieces: list[Any]) -> None:
    """A file without a checksum holds `torch.save` archives, whose entries have their own."""
    with file.open("rb") as stream:
        for piece in pieces:
            if getattr(piece, "transform_descriptors", None):  # Compressed, or encrypted.
                continue
            stream.seek(piece.offset)
            content = stream.read(piece.length)
            try:
                with zipfile.ZipFile(io.BytesIO(content)) as archive:
                    for entry in archive.infolist():
                        if entry.external_attr:  # Torch skips a "folder", and leaves garbage.
                            raise zipfile.BadZipFile(f"{entry.filename} is not a plain file")
                        if entry.CRC:  # Torch can be told to leave it out.
                            archive.read(entry)
                with suppress(pickles.Refused):  # That is no damage, and the load may not need it.
                    pickles.load_item(file.name, content, weights_only=True, device="cpu")
            except Exception as error:
                raise CheckpointError(f"{file} is damaged ({error!r})") from error
