"""Questions, with what is known of their answers."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msa_core.errors import InvalidArgument
from msa_server.files import kinds
from msa_server.files.isolation import read_isolated
from msa_server.files.opening import kind_of, open_file
from msa_server.files.readers import read_unparsed
from msa_server.files.reading import Reading
from msa_server.files.rows.record import Record


@dataclass(frozen=True)
class Case:
    question: str
    answers: list[str]
    # The ids of the documents that it needs.
    relevant: list[str]
    # The same in the MSA reference's files, which give the documents' text.
    references: list[str] = field(default_factory=list)


def read_records(path: Path, main: str) -> Iterator[Record]:
    """From a table of any kind that has the column `main`. A file with another suffix is taken for JSON."""
    kind = kind_of(path) if kind_of(path) in kinds.TABLES else ".json"
    with open_file(path.expanduser(), Reading(text=main), kind) as file:
        items = read_isolated(file) if kind in kinds.PARSED else read_unparsed(file)
        yield from (item for item in items if isinstance(item, Record))


def read_questions(path: Path) -> list[Case]:
    cases = [_case(record) for record in read_records(path, "question")]
    if not cases:
        raise InvalidArgument(f"{path} holds no questions")
    return cases


def _case(record: Record) -> Case:
    if "query" in record.fields and "question" not in record.fields:
        return Case(record.required("query"), record.texts("answer"), [], record.texts("reference_list"))
    return Case(record.required("question"), record.texts("answers"), record.texts("relevant"))
