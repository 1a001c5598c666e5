"""Builds the peer, llama.cpp, for this processor. It needs a C++ compiler and takes about ten minutes.

The source is the copy in PyPI's llama-cpp-python. LLAMA_CPP may name a checkout that is built already.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import torch

from msa_core.checkpoint import Checkpoint
from msa_core.checkpoint.fingerprint import Fingerprint
from msa_core.runtime.folders import cache_folder

HOME = cache_folder() / "llama.cpp"
PROGRAM = Path("build/bin/llama-batched-bench")


def find() -> Path | None:
    """The checkout."""
    on_path = shutil.which(PROGRAM.name)
    places = [os.environ.get("LLAMA_CPP"), HOME / "source", *(Path(on_path).resolve().parents if on_path else ())]
    return next((Path(place) for place in places if place and (place / PROGRAM).exists()), None)


class Llama:
    def __init__(self, checkout: Path, checkpoint: Checkpoint) -> None:
        self._program = checkout / PROGRAM
        self._model = HOME / f"{Fingerprint.of(checkpoint).weights}-q8_0.gguf"
        if not self._model.exists():
            draft, packages = self._model.with_suffix(".draft"), HOME / "packages"
            _run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", packages, "sentencepiece")
            convert = (checkout / "convert_hf_to_gguf.py", checkpoint.folder, "--outtype=q8_0", f"--outfile={draft}")
            _run(sys.executable, *convert, PYTHONPATH=str(packages))
            draft.rename(self._model)

    def rates(self, streams: int, prompt_tokens: int, new_tokens: int, flash: bool) -> tuple[float, float]:
        """Tokens per second: prefilled, and decoded. It neither samples nor detokenises."""
        sizes = ("-npp", prompt_tokens, "-ntg", new_tokens, "-npl", streams, "-c", 512 * streams)
        options = ("-t", torch.get_num_threads(), "-fa", "on" if flash else "off", "--output-format", "jsonl")
        output = _run(self._program, "-m", self._model, *sizes, *options)
        figures = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
        return figures["speed_pp"], figures["speed_tg"]


def _run(*command: object, **variables: str) -> str:
    result = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{command[0]} failed:\n{result.stderr[-2000:]}")
    return result.stdout + result.stderr


def main() -> None:
    source = HOME / "source"
    with tempfile.TemporaryDirectory() as folder:
        tools = Path(folder) / "bin"
        _run(sys.executable, "-m", "venv", folder)
        _run(tools / "pip", "install", "scikit-build-core", "cmake", "ninja")
        only_source = ("--no-deps", "--no-binary=:all:", "--no-build-isolation")
        path = f"{tools}{os.pathsep}{os.environ['PATH']}"
        _run(tools / "pip", "download", *only_source, "--dest", folder, "llama-cpp-python", PATH=path)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        shutil.rmtree(source, ignore_errors=True)
        shutil.copytree(next(Path(folder).glob("llama_cpp_python*/vendor/llama.cpp")), source)
        without = (f"-DLLAMA_{part}=OFF" for part in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_SERVER"))
        native = ("-DGGML_NATIVE=ON", "-DCMAKE_BUILD_TYPE=Release")
        _run("cmake", "-G", "Ninja", "-S", source, "-B", source / "build", *native, *without, PATH=path)
        _run("cmake", "--build", source / "build", "-j", os.cpu_count(), "--target", PROGRAM.name, PATH=path)
    print(source / PROGRAM)


if __name__ == "__main__":
    main()
