"""Finding the scans under a path, and giving each a name of its own."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from nnunet_fbp._support.errors import FBPError
from nnunet_fbp._support.files import digest
from nnunet_fbp.scans.archives import Zipped, unpacked
from nnunet_fbp.scans.cases import Case
from nnunet_fbp.scans.outputs import is_extra
from nnunet_fbp.scans.volumes import DEFAULT_ENDING, VolumeFile

log = logging.getLogger(__name__)

_RESERVED_NAMES = ("dataset", "plans")  # nnU-Net's own JSON files in a folder of predictions
_MOST_NAME_BYTES = 222  # which leaves room, in a file's 255, for a digest, an ending and the prefix of a partial file


def find_cases(
    path: Path | str, *, channels: int = 1, series: Sequence[str] = (), exclude: Path | None = None
) -> list[Case]:
    """Return the cases in a file or in a folder and all below it, sorted by name.

    Args:
        path: A volume file, or a folder or zip of volume files and DICOM series.
        channels: With more than one, files are joined by their endings _0000, _0001 and so on.
        series: Keeps only DICOM series that match one of these.
        exclude: A folder to stay out of, such as that of the results.
    """
    path = Path(path)
    if not path.exists():
        raise FBPError(f"{path} does not exist.")
    root = path if path.is_dir() else path.parent
    files = list(_walk(path, exclude)) if path.is_dir() else [_header_of(path)]
    skipped: Counter[str] = Counter()
    archives = [file for file in files if file.suffix.lower() == ".zip"]
    cases = _cases([file for file in files if file.suffix.lower() != ".zip"], root, channels, series, skipped)
    cases += [case for archive in archives for case in _zipped_cases(archive, root, channels, series, skipped)]
    reasons = [f"Skipped {count} DICOM images: {reason}." for reason, count in skipped.items()]
    if not cases:
        nothing = f"{path} holds no scan: no NIfTI, NRRD or MetaImage file, and no matching axial CT series."
        raise FBPError(" ".join([nothing, *reasons]))
    for reason in reasons:
        log.info("%s", reason)
    cases = [
        case if len(case.sources) == channels else replace(case, fault=case.fault or _channel_fault(channels))
        for case in cases
    ]
    return sorted(_with_unique_names(cases, root), key=lambda case: case.name)


def _header_of(path: Path) -> Path:
    """Return the .hdr beside an .img, or any other file itself."""
    header = path.with_name(re.sub(r"\.img(\.gz)?$", ".hdr", path.name).replace(".IMG", ".HDR"))
    return next(filter(Path.exists, (header, header.with_name(f"{header.name}.gz"))), path)


def _cases(
    files: Sequence[Path], root: Path, channels: int, series: Sequence[str], skipped: Counter[str]
) -> list[Case]:
    volumes = [source for file in files if (source := VolumeFile.of(file))]
    taken = {path for volume in volumes for path in volume.paths}
    others = [file for file in files if file not in taken and file.suffix.lower() != ".json"]
    return _volume_cases(volumes, root, channels) + (_dicom_cases(others, root, series, skipped) if others else [])


def _zipped_cases(archive: Path, root: Path, channels: int, series: Sequence[str], skipped: Counter[str]) -> list[Case]:
    """Return the cases in a zip. An only one takes the archive's name."""
    name = "_".join(archive.relative_to(root).with_suffix("").parts)
    try:
        with unpacked(archive) as folder:
            found = _cases(list(_walk(folder, None)), folder.parent, channels, series, skipped)
            names = [name + case.name.removeprefix(folder.name) * (len(found) > 1) for case in found]
            sources = [tuple(Zipped.of(archive, source, folder) for source in case.sources) for case in found]
            return list(map(Case, names, sources, (case.fault for case in found), strict=True))
    except FBPError as error:
        return [Case(name, (VolumeFile(archive, DEFAULT_ENDING),), str(error))]


def _walk(folder: Path, exclude: Path | None) -> Iterator[Path]:
    seen = {exclude.resolve()} if exclude else set()
    for parent, folders, names in os.walk(folder, followlinks=True, onerror=_refuse):
        seen.add(Path(parent).resolve())
        folders[:] = sorted(f for f in folders if _is_wanted(Path(parent, f)) and Path(parent, f).resolve() not in seen)
        yield from filter(_is_wanted, (Path(parent, name) for name in sorted(names)))


def _refuse(error: OSError) -> None:
    raise error


def _is_wanted(path: Path) -> bool:
    return not (path.name.startswith((".", "__MACOSX")) or path.is_fifo() or is_extra(path))


def _channel_fault(channels: int) -> str:
    return f"the model needs {channels} channels, in files that end in _0000 to _{channels - 1:04}."


def _volume_cases(volumes: Iterable[VolumeFile], root: Path, channels: int) -> list[Case]:
    groups: dict[tuple[str, object], list[VolumeFile]] = defaultdict(list)
    for volume in volumes:
        stem = re.sub(r"(?<=.)_0000$" if channels == 1 else r"(?<=.)_\d{4}$", "", volume.stem)
        name = "_".join([*volume.path.parent.relative_to(root).parts, stem])
        groups[name, volume.path if channels == 1 else (volume.path.parent, volume.ending)].append(volume)
    cases = []
    for (name, _), sources in groups.items():
        in_order = channels == 1 or all(source.stem.endswith(f"_{i:04}") for i, source in enumerate(sources))
        cases.append(Case(name, tuple(sources), None if in_order else _channel_fault(channels)))
    return cases


def _dicom_cases(files: Sequence[Path], root: Path, wanted: Sequence[str], skipped: Counter[str]) -> list[Case]:
    from nnunet_fbp.scans.dicom.series import sort_series

    found = sort_series(files, root)
    skipped.update(found.skipped)

    def name_of(folder: Path) -> str:
        return "_".join(folder.relative_to(root).parts) or root.resolve().name

    folders = {series.key: Path(os.path.commonpath([p.parent for p in series.paths])) for series in found.series}
    shared = Counter(folders.values())
    cases = []
    for series in found.series:
        if not wanted or any(map(series.matches, wanted)):
            folder = folders[series.key]
            suffix = f"_{re.sub(r'[^0-9]', '', series.number)}_{series.key}" if shared[folder] > 1 else ""
            cases.append(Case(name_of(folder) + suffix, (series,)))
    fault = "the DICOM header is truncated or damaged."
    return cases + [Case(name_of(path), (VolumeFile(path, DEFAULT_ENDING),), fault) for path in found.damaged]


def _with_unique_names(cases: Sequence[Case], root: Path) -> Iterator[Case]:
    """Tell apart names that are equal, if only on a disk that ignores letter case."""
    cases = [replace(case, name=_usable(case.name)) for case in cases]
    taken = Counter([*_RESERVED_NAMES, *(case.name.casefold() for case in cases)])
    for case in cases:
        mark = digest(_first_file(case).relative_to(root).as_posix())[:6]
        yield case if taken[case.name.casefold()] == 1 else replace(case, name=f"{case.name}_{mark}")


def _first_file(case: Case) -> Path:
    manifest = case.sources[0].manifest()
    return Path(manifest.get("file") or manifest["files"][0])


def _usable(name: str) -> str:
    """Return a name that any disk and table can hold. Bytes that are not UTF-8 are taken as Latin-1."""
    name = re.sub("[\udc80-\udcff]", lambda match: chr(ord(match[0]) - 0xDC00), name)
    if len(encoded := name.encode()) <= _MOST_NAME_BYTES:
        return name
    return f"{encoded[: _MOST_NAME_BYTES - 17].decode(errors='ignore')}_{digest(name)}"
