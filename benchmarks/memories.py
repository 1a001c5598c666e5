"""Conversation memory: recall against the same turns as documents, and how often a later memory wins."""

import argparse
from pathlib import Path

from benchmarks.serving import serving
from benchmarks.timing import SMOL, report
from msa_server import Client, Document
from msa_server.files.corpus import Corpus
from msa_server.files.questions import read_questions

DEPTHS = (1, 5)
# Model-written. What was said first, what was said later, a question, and a word of its right answer.
REVISIONS = [
    ("I live in Berlin.", "I moved to Lisbon.", "Where do I live?", "Lisbon"),
    ("I work for a bank.", "I quit the bank and joined a hospital.", "Where do I work?", "hospital"),
    ("My favourite film is Alien.", "My favourite film is Amelie.", "What is my favourite film?", "Amelie"),
    ("I have an iPhone.", "I replaced my phone with a Pixel.", "What phone do I have?", "Pixel"),
    ("The launch is in May.", "The launch has been postponed to August.", "When is the launch?", "August"),
    ("My e-mail is a@example.com.", "My new e-mail is zed@example.org.", "What is my e-mail address?", "zed"),
    ("I cycle to work.", "I take the tram to work now.", "How do I get to work?", "tram"),
    ("My doctor is Dr Amari.", "Dr Quist is my doctor these days.", "Who is my doctor?", "Quist"),
    ("I eat meat.", "I became a vegetarian.", "What is my diet?", "vegetarian"),
    ("Our budget is 500 euros.", "Actually, the budget is 800 euros.", "What is our budget?", "800"),
    ("I work at a bakery.", "I moved to Porto.", "Where do I work?", "bakery"),
    ("I live in Graz.", "My brother moved to Cork.", "Where do I live?", "Graz"),
]
BETWEEN = ["My cat is called Miso.", "I had pasta for lunch.", "I need to call the plumber tomorrow."]


def recall(client: Client, ids: dict[str, str], questions: Path, user: str = "") -> dict[int, float]:
    """`ids` has each turn's id in the bank."""
    shares: dict[int, list[float]] = {depth: [] for depth in DEPTHS}
    for case in read_questions(questions):
        found = [hit.id for hit in client.search(case.question, user=user).hits]
        for depth, own in shares.items():
            own.append(sum(ids.get(id) in found[:depth] for id in case.relevant) / len(case.relevant))
    return {depth: sum(own) / len(own) for depth, own in shares.items()}


def compare_recall(address: str, corpus: Path, questions: Path) -> None:
    turns = {document.id: document.text for document in Corpus(corpus)}
    with Client(address, bank="documents") as client:
        client.add([Document(*turn) for turn in turns.items()])
        as_documents = recall(client, {id: id for id in turns}, questions)
    with Client(address, bank="memories") as client:
        ids = client.remember(*({"role": "user", "content": text} for text in turns.values()), user="reader")
        as_memories = recall(client, dict(zip(turns, ids, strict=True)), questions, "reader")
    for depth in DEPTHS:
        report(recall_at=depth, as_documents=as_documents[depth], as_memories=as_memories[depth])


def count_revisions(address: str) -> None:
    right = 0
    with Client(address, bank="revisions") as client:
        for user, (first, later, question, word) in enumerate(REVISIONS):
            for text in (first, *BETWEEN, later):
                client.ask(text, user=str(user), remember=True, max_tokens=24)
            right += word.lower() in client.ask(question, user=str(user), max_tokens=32).text.lower()
    report(right=right, of=len(REVISIONS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--recall", nargs=2, type=Path, metavar=("TURNS", "QUESTIONS"))
    arguments = parser.parse_args()
    with serving(arguments.model, "--dtype=auto") as server:
        count_revisions(server.address)
        if arguments.recall:
            compare_recall(server.address, *arguments.recall)


if __name__ == "__main__":
    main()
