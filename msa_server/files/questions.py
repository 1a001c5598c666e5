"""Questions, with what is known of their answers."""

from dataclasses import dataclass
from pathlib import Path

from msa_core.errors import InvalidArgument
from msa_server.files.records import read_records


@dataclass(frozen=True)
class Case:
    question: str
    answers: list[str]
    # The ids of the documents that it needs.
    relevant: list[str]


def read_questions(path: Path) -> list[Case]:
    records = read_records(path.expanduser(), "question")
    if not records:
        raise InvalidArgument(f"{path} holds no questions")
    return [Case(record.required("question"), record.texts("answers"), record.texts("relevant")) for record in records]
