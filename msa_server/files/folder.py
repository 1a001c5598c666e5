"""Chooses the files of a folder that are worth reading, and says why it passes over the others."""

import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path, PurePath

import rignore

from msa_server.files import kinds
from msa_server.files.opening import kind_of

IGNORED = "what .gitignore names"
GENERATED = "what looks like dependencies or build output"
SECRET = "what seems to hold secrets"

_DEPENDENCY_FOLDERS = ("node_modules", "bower_components", "site-packages", "dist-packages", "__pycache__")
# A folder that holds one of these is a virtual environment or a cache.
_MARKERS = ("pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")
# These may also hold people's documents, so only code and data are passed over there.
_BUILD_FOLDERS = frozenset(("build", "_build", "dist", "target", "out", "obj", "vendor", "third_party", "coverage"))
_MACHINE_KINDS = (*kinds.CODE, *kinds.SETTINGS, *kinds.JSON)
_GENERATED_NAME = re.compile(r"[.-](min|bundle|lock)\.\w+$|_pb2\w*\.pyi?$|\.pb\.\w+$", re.IGNORECASE)
_SECRET_NAME = re.compile(r"secrets?\b|credentials?\b|passw(or)?ds?\b|kubeconfig", re.IGNORECASE)
_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY|\b(AKIA[0-9A-Z]{16}|gh[pous]_\w{36}|sk-[\w-]{32}|xox[abp]-[\w-]{10})")
_NAMED_SECRET = r"""(?:password|passwd|secret|(?:api|access|secret|private)[_ -]?key|[_ -]token)["']?[ \t]*[:=][ \t]*"""
# A value that begins with one of these stands for a secret that is kept elsewhere.
_VALUE = r"""[^\s"'$<{%(\[][^\s"']{5,200}"""
_SECRET_IN_CODE = re.compile(rf"""{_NAMED_SECRET}["']{_VALUE}["']""", re.IGNORECASE)
_SECRET_IN_SETTINGS = re.compile(rf"""{_NAMED_SECRET}["']?{_VALUE}|://[^\s:/@]+:{_VALUE}@""", re.IGNORECASE)


def walk(
    root: Path, ignore: bool, tracked: Collection[Path], on_error: Callable[[OSError], None]
) -> Iterator[tuple[Path, str]]:
    """Each file, and each folder that isn't entered, with the reason to pass it over if there is one.

    As in git, a file that is `tracked` already is never passed over. Those paths are relative to the root.
    """
    kept = {root / each for path in tracked for each in (path, *path.parents)}
    unignored = _unignored(root) if ignore else None

    def reason(path: Path) -> str:
        if unignored is None or path in kept:
            return ""
        if _is_dependencies(path):
            return GENERATED
        return reason_by_name(path.relative_to(root)) if path in unignored else IGNORED

    for folder, folders, files in os.walk(root, onerror=on_error):
        # Word keeps a "~$" file beside each document that it has open.
        for name in sorted(name for name in files if not name.startswith((".", "~$"))):
            yield Path(folder, name), reason(Path(folder, name))
        reasons = {name: reason(Path(folder, name)) for name in sorted(folders) if not name.startswith(".")}
        yield from ((Path(folder, name), why) for name, why in reasons.items() if why)
        folders[:] = [name for name, why in reasons.items() if not why]


def is_readable(path: PurePath) -> bool:
    """A pickle among documents is rarely a corpus."""
    kind = kind_of(path)
    return (kind in kinds.KINDS and kind not in kinds.PICKLE) or path.name.lower() in kinds.TEXT_NAMES


def reason_by_name(path: PurePath) -> str:
    """`path` is relative to the folder that was given."""
    folders = path.parts[:-1]
    if any(name in _DEPENDENCY_FOLDERS for name in folders):
        return GENERATED
    if kind_of(path) not in _MACHINE_KINDS:
        return ""
    if _GENERATED_NAME.search(path.name) or not _BUILD_FOLDERS.isdisjoint(folders):
        return GENERATED
    return SECRET if _SECRET_NAME.search(path.name) and kind_of(path) not in kinds.CODE else ""


def holds_secret(kind: str, text: str) -> bool:
    """For source code, settings and a table's row. Prose may speak of passwords, and is never judged."""
    if kind not in (*kinds.CODE, *kinds.SETTINGS, *kinds.TABLES):
        return False
    named = _SECRET_IN_CODE if kind in kinds.CODE else _SECRET_IN_SETTINGS
    return bool(_KEY.search(text) or named.search(text))


def _is_dependencies(path: Path) -> bool:
    if not os.path.isdir(path):  # noqa: PTH112
        return False
    return path.name in _DEPENDENCY_FOLDERS or any(os.path.lexists(path / marker) for marker in _MARKERS)


def _unignored(root: Path) -> set[Path]:
    """The .gitignore files above the folder count only within a git repository."""
    in_repository = any((folder / ".git").exists() for folder in root.resolve().parents)
    walker = rignore.walk(
        root,
        ignore_hidden=True,
        read_ignore_files=False,
        read_global_git_ignore=False,
        read_parents_ignores=in_repository,
        require_git=in_repository,
        should_exclude_entry=lambda path: path != root and _is_dependencies(path),
    )
    found = set()
    while True:
        try:
            found.add(next(walker))
        except StopIteration:
            return found  # type: ignore[return-value]
        except OSError:
            # `walk` meets the same folder, and reports it.
            continue
