"""Time and memory to read a large synthetic PDF and workbook, against a tenth of each."""

import random
import resource
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import openpyxl
import psutil

from benchmarks.timing import report, seconds, side_by_side
from msa_server.files.corpus import Corpus
from msa_server.prose import prose
from tests.support.files import pdf_of, placed

PAGES, LINES, WORDS = 500, 48, 14
ROWS = 100_000
TURNS = 3


def write_pdf(path: Path, pages: int) -> None:
    words = [word for word in prose().split() if word.isascii() and word.isalpha()]
    chance = random.Random(0)

    def page(number: int) -> str:
        body = [placed(" ".join(chance.choices(words, k=WORDS)), 60, 760 - 14 * line, 10) for line in range(LINES)]
        return "".join([placed("Annual report", 60, 810, 9), *body, placed(f"Page {number}", 280, 30, 9)])

    path.write_bytes(pdf_of(*map(page, range(1, pages + 1))))


def write_workbook(path: Path, rows: int) -> None:
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet("Orders")
    sheet.append(["Order", "Customer", "Town", "Item", "Count", "Price", "Share", "Note"])
    for row in range(rows):
        sheet.append([row, f"Customer {row}", f"Town {row % 97}", "Kettle", row % 9, row / 8, 0.075, f"Note {row}"])
    workbook.save(path)


def read(path: Path) -> None:
    corpus = Corpus(path)
    assert sum(len(document.text) for document in corpus) and not corpus.problems


def compare(large: Path, small: Path) -> dict[str, float]:
    """In a process of its own, so that the peaks are those of reading. Its parser is running before any turn counts."""
    times = side_by_side({path.stem: partial(seconds, partial(read, path)) for path in (small, large)}, TURNS)
    [parser] = [child for child in psutil.Process().children() if "msa_server.files.parsers" in child.cmdline()]
    [peak] = [line for line in Path(f"/proc/{parser.pid}/status").read_text().splitlines() if "VmHWM" in line]
    return {
        "seconds": times["large"],
        "ratio": times["large"] / times["small"],
        "parser_mb": int(peak.split()[1]) / 1e3,
        "caller_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
    }


def main() -> None:
    jobs: list[tuple[str, Callable[[Path, int], None], int]] = [
        ("pdf", write_pdf, PAGES),
        ("xlsx", write_workbook, ROWS),
    ]
    for kind, write, size in jobs:
        with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
            large, small = Path(folder, f"large.{kind}"), Path(folder, f"small.{kind}")
            write(large, size)
            write(small, size // 10)
            figures = pool.submit(compare, large, small).result()
        report(**{f"{kind}_{name}": value for name, value in figures.items()})


if __name__ == "__main__":
    main()
