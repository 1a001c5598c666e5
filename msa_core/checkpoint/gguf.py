"""Unpacks a GGUF file, once, into a checkpoint folder in the cache."""

import contextlib
import os
import shutil
from pathlib import Path

from filelock import FileLock

from msa_core.checkpoint import hub
from msa_core.checkpoint.digests import digest_of
from msa_core.errors import InvalidArgument, NotFound, Unavailable, Unsupported, describe, quoted
from msa_core.runtime.folders import cache_folder, lack_of_space, make_private_folder


def is_gguf(model: str) -> bool:
    return model.lower().endswith(".gguf") and not Path(model).expanduser().is_dir()


def find(model: str, revision: str | None, on_progress: hub.OnProgress | None) -> Path:
    """`model` is a path, or OWNER/REPOSITORY/FILE on the hub."""
    path, parts = Path(model).expanduser(), model.split("/", 2)
    if not path.is_file() and len(parts) == 3 and not model.startswith((".", "/", "~")):
        repository, file = "/".join(parts[:2]), parts[2]
        with contextlib.suppress(Unavailable):
            path = hub.cached(repository, revision, [file]) / file
        if not path.is_file():
            path = hub.download(repository, revision, [file], on_progress) / file
    if not path.is_file():
        raise NotFound(f"there is no model file {quoted(model, 200)}")
    return path


def unpacked(file: Path) -> Path:
    folder = cache_folder() / "gguf" / digest_of([file])
    make_private_folder(folder.parent)
    with FileLock(folder.with_suffix(".lock")):  # A cluster's nodes start together.
        if not folder.is_dir():
            draft = folder.with_suffix(".draft")
            try:
                _unpack(file, draft)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
    return folder


def _unpack(file: Path, folder: Path) -> None:
    """Float16 has three more bits than bfloat16, and a GGUF block's scale is one."""
    import transformers

    transformers.logging.disable_progress_bar()
    source, name = os.fspath(file.absolute().parent), file.name
    try:
        transformers.AutoTokenizer.from_pretrained(source, gguf_file=name).save_pretrained(folder)
        widening = transformers.GgufConfig(dequantize=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(
            source, gguf_file=name, quantization_config=widening, dtype="float16"
        )
        model.save_pretrained(folder, save_original_format=False)
    except ImportError as error:
        raise Unsupported(f"{name} needs the `quantised` extra: {describe(error)}") from None
    except Exception as error:  # Its readers' errors share no base class.
        cause = lack_of_space(folder.parent) or describe(error)
        raise InvalidArgument(f"{name} can't be unpacked as a GGUF language model: {cause}") from None
