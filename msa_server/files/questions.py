"""Questions, with what is known of their answers."""

from dataclasses import dataclass, field
from pathlib import Path

from msa_core.errors import InvalidArgument
from msa_server.files.opening import open_file
from msa_server.files.record import Record
from msa_server.files.records import RECORD_READERS


@dataclass(frozen=True)
class Case:
    question: str
    answers: list[str]
    # The ids of the documents that it needs.
    relevant: list[str]
    # The same in the MSA reference's files, which give the documents' text.
    references: list[str] = field(default_factory=list)


def read_questions(path: Path) -> list[Case]:
    with open_file(path.expanduser()) as file:
        read = RECORD_READERS.get(file.kind, RECORD_READERS[".json"])
        cases = [_case(record) for record in read(file, "question")]
    if not cases:
        raise InvalidArgument(f"{file.name} holds no questions")
    return cases


def _case(record: Record) -> Case:
    if "query" in record.fields and "question" not in record.fields:
        return Case(record.required("query"), record.texts("answer"), [], record.texts("reference_list"))
    return Case(record.required("question"), record.texts("answers"), record.texts("relevant"))
