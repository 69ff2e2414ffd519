"""Versioned JSON files that people may edit by hand."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any


def write_document(
    path: str | os.PathLike[str], kind: str, version: int, body: dict[str, Any]
) -> None:
    """Write through a scratch file, so that an interrupted save leaves the old file whole."""
    scratch = Path(f"{os.fspath(path)}.{os.getpid()}.tmp")
    text = json.dumps({"format": kind, "version": version, **body}, indent=2)
    scratch.write_text(text + "\n", encoding="utf-8")
    scratch.replace(path)


def read_document(
    path: str | os.PathLike[str], kind: str, version: int, max_bytes: int
) -> dict[str, Any]:
    """The body of a file of that kind, in any encoding that JSON allows, with or without a BOM."""
    with open(path, "rb") as file:
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{path} is over {max_bytes:,} bytes, too large for a {kind} file")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(document, dict) or document.pop("format", None) != kind:
        raise ValueError(f'{path} is not a {kind} file: it lacks "format": "{kind}"')
    found = document.pop("version", None)
    if type(found) is not int:
        raise ValueError(f'{path} has version {found!r}; write a whole number: "version": 1')
    if not 1 <= found <= version:
        raise ValueError(
            f"{path} has version {found!r}, and this tshard reads up to version {version}; "
            "correct the file or upgrade tshard"
        )
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, object]:
    members: dict[str, Any] = {}
    for key, value in pairs:
        if key in members:
            raise ValueError(f'the key "{key}" appears twice')
        members[key] = value
    return members
