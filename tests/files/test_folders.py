"""What a folder's reading passes over."""

import io

import pytest

from msa_server.files.corpus import Corpus
from msa_server.files.reading import Reading
from msa_server.files.upload import Upload
from tests.support.files import read_all, write

KEPT = {
    "README": "Read me.",
    "src/fees.py": 'password = os.environ["PASSWORD"]',
    "src/keep.log": "Kept by a negated pattern.",
    "settings.yaml": "max_tokens: 100000\npassword: ${DB_PASSWORD}",
    "vendor/contract.md": "A vendor's contract.",
    "Secret garden.txt": "The password: swordfish",
}
PASSED_OVER = {
    "run.log": ".gitignore",
    "private/diary.md": ".gitignore",
    "src/scratch.py": ".gitignore",
    "node_modules/left/README.md": "dependencies",
    "env/lib/six.py": "dependencies",
    "dist/app.js": "build output",
    "app.min.js": "build output",
    "pnpm-lock.yaml": "build output",
    "secrets.yaml": "secrets",
    "db.ini": "secrets",
    "src/deploy.sh": "secrets",
    "logins.csv": "secrets",
}
CONTENTS = {
    "db.ini": "url = postgres://app:hunter22@db/app",
    "src/deploy.sh": "export API_KEY='abcd1234efgh'",
    "logins.csv": "site,password\nbank,hunter22",
    ".gitignore": "*.log\n!keep.log\n/private/",
    "src/.gitignore": "scratch.py",
    "env/pyvenv.cfg": "home = /usr",
}


@pytest.fixture
def project(tmp_path):
    for name, content in (dict.fromkeys(PASSED_OVER, "Some text.") | KEPT | CONTENTS).items():
        write(tmp_path / "project" / name, content)
    return tmp_path / "project"


def test_dependencies_build_output_and_secrets_are_passed_over_and_reported(project):
    corpus = Corpus(project)
    assert {document.id for document in corpus} == {f"project/{name}" for name in KEPT}
    assert len(corpus.notices) == 3 and "hunter22" not in str(corpus.notices)
    for name, reason in PASSED_OVER.items():
        assert any(f"project/{name}".startswith(id) for id in corpus.passed_over)
        assert any(reason in notice for notice in corpus.notices) and not corpus.lacks(f"project/{name}")


def test_they_are_read_when_named_or_asked_for_or_already_in_the_bank(project):
    assert len(read_all(project, ignore=False)[0]) == len(KEPT) + len(PASSED_OVER) + 1
    assert all(read_all(project / name)[0] for name in PASSED_OVER)
    corpus = Corpus(project)
    corpus.keep_reading([str(project / "private/diary.md"), str(project / "db.ini")])
    assert {document.id for document in corpus} == {f"project/{name}" for name in (*KEPT, "private/diary.md", "db.ini")}


@pytest.mark.parametrize("in_repository", [False, True])
def test_a_gitignore_above_the_folder_counts_only_in_a_repository(project, in_repository, monkeypatch):
    write(project / "src/other.log", "Some text.")
    if in_repository:
        write(project / ".git/HEAD", "")
    monkeypatch.chdir(project)
    ids = {document.id for document in Corpus(project.relative_to(project) / "src")}
    assert ("src/other.log" in ids) != in_repository and "src/fees.py" in ids


def test_a_dropped_folders_dependencies_are_passed_over_too():
    names = ["build/a.md", "site/node_modules/x/README.md", "site/dist/data.json"]
    upload = Upload([(name, io.BytesIO(b"Some text.")) for name in names], Reading())
    assert [document.id for document in upload] == names[:1] and upload.passed_over == names[1:]
