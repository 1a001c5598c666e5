"""Regenerates the Python stubs from proto/, or with --check fails if they are stale.

Run it through `make proto`, which supplies the pinned generator.
"""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
TARGET = ROOT / "msa_core" / "proto"
PUBLIC = "msa/v1/api.proto"
INTERNAL = ["msa/node/v1/node.proto", "msa/snapshot/v1/snapshot.proto"]


def generate() -> dict[str, str]:
    """The stubs' text by file name, rewritten to live side by side in `msa_core.proto`."""
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"-I{ROOT / 'proto'}"]
    with tempfile.TemporaryDirectory() as out:
        subprocess.run([*protoc, f"--python_out={out}", f"--pyi_out={out}", PUBLIC, *INTERNAL], check=True)
        subprocess.run([*protoc, f"--grpc_python_out={out}", PUBLIC], check=True)
        return {path.name: relocate(path.read_text()) for path in Path(out).rglob("*.py*")}


def relocate(source: str) -> str:
    source = source.replace("from msa.v1 import", "from msa_core.proto import")
    source = source.replace(": bool = ...", ": _Optional[bool] = ...")  # As every other type has it.
    return re.sub(r"'msa\.(?:\w+\.)?v1\.(\w+_pb2)'", r"'msa_core.proto.\1'", source)


def main() -> None:
    stubs = generate()
    if "--check" not in sys.argv:
        for name, text in stubs.items():
            (TARGET / name).write_text(text)
        return
    committed = {path.name: path.read_text() for path in TARGET.glob("*_pb2*")}
    stale = sorted(name for name in stubs | committed if stubs.get(name) != committed.get(name))
    if stale:
        sys.exit(f"stale stubs: {', '.join(stale)}; run `make proto`")


if __name__ == "__main__":
    main()
