"""Small files: checked on the way in, whole or absent on the way out."""

import csv
import hashlib
import json
import secrets
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from nnunet_fbp._support.errors import FBPError

Json = dict[str, Any]

_FORMULA_STARTS = tuple("=+-@\t\r")


class Schema(BaseModel):
    """A frozen value that is stored as JSON and refuses keys it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


def optional(**limits: Any) -> Any:
    """Return a field that a later version of a format added, and that is written only if it has a value."""
    return Field(default=None, exclude_if=lambda value: value is None, **limits)


def validate[S: BaseModel](schema: type[S], content: object, source: object) -> S:
    """Return `content` as `schema`, or name each wrong key and value of `source`."""
    try:
        return schema.model_validate(content)
    except ValidationError as error:
        faults = [
            f"{'.'.join(map(str, fault['loc'])) or 'content'}: {fault['msg']}"
            + ("" if isinstance(fault["input"], dict | list) else f" (got {fault['input']!r})")
            for fault in error.errors()[:5]
        ]
        raise FBPError(f"{source}: {'; '.join(faults)}") from None


def read_json(path: Path) -> Json:
    """Return the JSON object in a file."""
    return parse_json(path.read_bytes(), path)


def parse_json(text: str | bytes, source: object) -> Json:
    """Return the JSON object in some text."""
    try:
        content = json.loads(text)
    except ValueError as error:
        raise FBPError(f"{source} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise FBPError(f"{source} must hold a JSON object.")
    return content


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a hidden path with the same ending, which becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{secrets.token_hex(4)}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(folder: Path, names: Collection[str]) -> None:
    """Delete what killed processes left while they wrote these files."""
    for stale in folder.glob(".partial-*-*"):
        if stale.name.split("-", 2)[2] in names:
            stale.unlink(missing_ok=True)


def write_bytes(content: bytes, path: Path) -> None:
    """Write a file whole."""
    with replacing(path) as partial:
        partial.write_bytes(content)


def write_json(content: object, path: Path) -> None:
    """Write a JSON file whole."""
    write_bytes(json.dumps(content, indent=2).encode() + b"\n", path)


def write_stamped(value: BaseModel, path: Path, stamp: str) -> None:
    """Write a value as JSON, with the stamp of the command that made it, if there is one."""
    write_json(value.model_dump(mode="json") | ({"stamp": stamp} if stamp else {}), path)


def read_stamped[S: BaseModel](schema: type[S], path: Path) -> S:
    """Read what `write_stamped` wrote."""
    return validate(schema, {key: value for key, value in read_json(path).items() if key != "stamp"}, path)


def write_csv(rows: Iterable[Iterable[object]], path: Path) -> None:
    """Write a table whole. Text that a spreadsheet would run as a formula gets a quote in front."""
    with replacing(path) as partial, partial.open("w", newline="", encoding="utf-8", errors="replace") as file:
        csv.writer(file).writerows(
            [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in row]
            for row in rows
        )


def read_csv(path: Path) -> list[dict[str, str]]:
    """Return the rows of a table as `write_csv` was given them."""
    quoted = tuple(f"'{start}" for start in _FORMULA_STARTS)
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as file:
        header, *rows = [[cell[cell.startswith(quoted) :] for cell in row] for row in csv.reader(file)] or [[]]
    return [dict(zip(header, row, strict=False)) for row in rows]


def digest(content: object) -> str:
    """Return a short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def files_digest(paths: Iterable[Path]) -> str:
    """Return a digest that changes when one of some files does, without reading them."""
    return digest([(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.exists()])
