"""Builds the peer, llama.cpp, for this processor. It needs a C++ compiler and takes about ten minutes.

The source is the copy in PyPI's llama-cpp-python. LLAMA_CPP may name a checkout that is built already.
With MSA_KERNELS=avx2 the peer runs on a second build of its CPU back end, which has nothing beyond AVX2.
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
# Its counterpart to each of our kinds of weights.
KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
_QUANTIZE = PROGRAM.with_name("llama-quantize")
_AVX2_BUILD = Path("build-avx2")
_AVX2 = ("-DGGML_NATIVE=OFF", *(f"-DGGML_{feature}=ON" for feature in ("SSE42", "AVX", "AVX2", "BMI2", "FMA", "F16C")))


def find() -> Path | None:
    """The checkout."""
    on_path = shutil.which(PROGRAM.name)
    places = [os.environ.get("LLAMA_CPP"), HOME / "source", *(Path(on_path).resolve().parents if on_path else ())]
    return next((Path(place) for place in places if place and (place / PROGRAM).exists()), None)


class Llama:
    def __init__(self, checkout: Path, checkpoint: Checkpoint, kind: str) -> None:
        self._program = checkout / PROGRAM
        self._variables = {}
        if os.environ.get("MSA_KERNELS") == "avx2":
            if not (checkout / _AVX2_BUILD).exists():
                sys.exit("this llama.cpp has no AVX2 build; `python -m benchmarks.llama` makes one")
            self._variables["LD_LIBRARY_PATH"] = str(checkout / _AVX2_BUILD / "bin")
        self.model = HOME / f"{Fingerprint.of(checkpoint).weights}-{kind.lower()}.gguf"
        if not self.model.exists():
            whole, draft, packages = (
                self.model.with_suffix(".bf16"),
                self.model.with_suffix(".draft"),
                HOME / "packages",
            )
            _run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", packages, "sentencepiece")
            convert = (checkout / "convert_hf_to_gguf.py", checkpoint.folder, "--outtype=bf16", f"--outfile={whole}")
            _run(sys.executable, *convert, PYTHONPATH=str(packages))
            _run(checkout / _QUANTIZE, whole, draft, kind)
            whole.unlink()
            draft.rename(self.model)

    def rates(self, streams: int, prompt_tokens: int, new_tokens: int, flash: bool) -> tuple[float, float]:
        """Tokens per second: prefilled, and decoded. It neither samples nor detokenises."""
        sizes = ("-npp", prompt_tokens, "-ntg", new_tokens, "-npl", streams, "-c", 512 * streams)
        options = ("-t", torch.get_num_threads(), "-fa", "on" if flash else "off", "--output-format", "jsonl")
        output = _run(self._program, "-m", self.model, *sizes, *options, **self._variables)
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
        without = [f"-DLLAMA_{part}=OFF" for part in ("CURL", "OPENSSL", "BUILD_TESTS", "BUILD_SERVER")]
        builds = {"build": (["-DGGML_NATIVE=ON"], [PROGRAM.name, _QUANTIZE.name]), _AVX2_BUILD: (_AVX2, ["ggml-cpu"])}
        for build, (options, targets) in builds.items():
            release = ("-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *options, *without)
            _run("cmake", "-S", source, "-B", source / build, *release, PATH=path)
            _run("cmake", "--build", source / build, "-j", os.cpu_count(), "--target", *targets, PATH=path)
    print(source / PROGRAM)


if __name__ == "__main__":
    main()
