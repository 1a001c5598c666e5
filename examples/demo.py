"""Starts a five-process cluster, loads examples/notes and asks it questions, all with the `msa` command."""

import io
import shlex
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

NOTES = Path(__file__).parent / "notes"
# The smaller of the two default models, since the larger may take minutes to download.
MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# Each question, words that its answer must hold, and the note that it must cite.
QUESTIONS = [
    ("Who discovered the comet?", "Halloran", "notes/discoveries.md"),
    ("What is the name of the observatory's cat?", "Parallax", "notes/people/staff.md"),
    ("What should I do if the boiler shows error E12?", "ash box", "notes/house/heating.md"),
    ("How much does a ticket for an open evening cost?", "9 euros", "notes/people/visits.md"),
]


def msa(*arguments: str) -> list[str]:
    print(f"\n$ msa {shlex.join(arguments)}", flush=True)
    return [sys.executable, "-m", "msa_server", *arguments]


def relay(stream: io.BufferedReader, until: str | None = None) -> str:
    """Shows a command's output as it comes, and returns it."""
    seen = b""
    while piece := stream.read1():
        sys.stdout.buffer.write(piece)
        sys.stdout.flush()
        seen += piece
        if until and until.encode() in seen:
            break
    return seen.decode(errors="replace")


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def ask_all(address: str) -> list[str]:
    """The questions that were answered wrongly."""
    subprocess.run(msa("add", "--server", address, str(NOTES)), check=True)
    subprocess.run(msa("status", "--server", address), check=True)
    wrong = []
    for question, words, note in QUESTIONS:
        with subprocess.Popen(msa("ask", "--server", address, question), stdout=subprocess.PIPE) as asking:
            answer, _, citations = relay(asking.stdout).partition("\n  [")
        if words not in answer or note not in citations:
            wrong.append(question)
    return wrong


def main() -> None:
    port = free_port()
    with tempfile.TemporaryDirectory() as data:
        layout = ("--memory", "2", "--prefill", "1", "--decode", "1")
        cluster = msa("serve", "--model", MODEL, *layout, "--data", data, "--grpc-port", str(port))
        with subprocess.Popen(cluster, stderr=subprocess.PIPE) as server:
            try:
                if "Ready." not in relay(server.stderr, until="Ready."):
                    sys.exit("The cluster didn't start.")
                wrong = ask_all(f"127.0.0.1:{port}")
            finally:
                server.terminate()
                relay(server.stderr)
    if wrong:
        sys.exit(f"\nThese answers aren't what the notes say: {wrong}")
    print(
        "\nNow try a folder of your own text, Markdown, HTML, PDF or Word files:\n\n"
        '  .venv/bin/msa ask --corpus ~/notes "your question"\n\n'
        "or keep the same cluster running, and open the web page whose address it prints:\n\n"
        "  .venv/bin/msa serve --corpus ~/notes --memory 2 --prefill 1 --decode 1"
    )


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
