"""The kinds of file that are read, by their suffixes."""

import zipfile
from contextlib import suppress

from msa_server.files.opening import File

PROSE = (".txt", ".text", ".rst")
MARKDOWN = (".md", ".markdown", ".mdx")
CODE = tuple(
    f".{suffix}"
    for suffix in """
        adoc asciidoc asm bash bat bib c cc cjs clj cmake cpp cs css cu cxx dart el elm erl ex exs f90 fs go gradle
        graphql groovy h hh hpp hs java jl js jsx kt kts less lisp lua m mjs ml mm nim org php pl pm proto ps1 py pyi
        qmd r rb rmd rs sass scala scss sh sql srt svelte swift tcl tex tf ts tsx typ v vb vtt vue zig zsh
    """.split()  # noqa: SIM905
)
SETTINGS = (".cfg", ".conf", ".ini", ".log", ".properties", ".toml", ".xml", ".yaml", ".yml")
JSON = (".json", ".jsonl", ".ndjson")
CSV = (".csv", ".tsv", ".tab")
PICKLE = (".pkl",)
PARQUET = (".parquet",)
EXCEL = (".xlsx", ".xlsm", ".xltx")
SHEETS = (*EXCEL, ".xls", ".ods")
HTML = (".html", ".htm", ".xhtml")
WORD = (".docx", ".docm", ".dotx")
POWERPOINT = (".pptx", ".pptm", ".ppsx")
MAIL = (".eml", ".mht", ".mhtml")
IMAGES = (".png", ".jpg", ".jpeg", ".tif", ".tiff", ".bmp", ".webp")
OTHERS = (".pdf", ".odt", ".odp", ".rtf", ".epub", ".mbox")

PLAIN = (*PROSE, *MARKDOWN, *CODE, *SETTINGS)
# Their rows may have ids of their own.
TABLES = (*JSON, *CSV, *PICKLE, *PARQUET, *SHEETS)
# These need a parser that may hang or crash, and so are read in a process of their own.
PARSED = (*PARQUET, *SHEETS, *HTML, *WORD, *POWERPOINT, *MAIL, *IMAGES, *OTHERS)
KINDS = tuple(dict.fromkeys([*PLAIN, *TABLES, *PARSED]))
# Text files that usually have no suffix.
TEXT_NAMES = ("readme", "changelog", "license", "licence", "notice", "authors", "todo", "makefile", "dockerfile")
# What to save a file of an unread kind as.
REPLACEMENTS = {".doc": ".docx", ".ppt": ".pptx", ".xlsb": ".xlsx", ".msg": ".eml", ".pages": ".docx"}

_SIGNATURES = {b"%PDF": ".pdf", b"PAR1": ".parquet", b"{\\rtf": ".rtf", b"\x89PNG": ".png", b"\xff\xd8\xff": ".jpg"}
_ZIP_PARTS = {"word/": ".docx", "xl/workbook.xml": ".xlsx", "ppt/": ".pptx", "META-INF/container.xml": ".epub"}
_OPENDOCUMENT = {b"text": ".odt", b"spreadsheet": ".ods", b"presentation": ".odp"}
# Office's old binary formats begin so, and so do its new ones once they have a password.
COMPOUND_FILE = b"\xd0\xcf\x11\xe0"


def true_kind(file: File) -> str:
    """The file's suffix, unless that says nothing. Web applications also export HTML and text as .xls and .doc."""
    head = file.head(1024)
    if head.startswith(COMPOUND_FILE) or (file.kind in KINDS and file.kind != ".xls"):
        return file.kind
    if head.startswith(b"PK\x03\x04"):
        return _kind_of_zip(file, head)
    if kind := next((kind for signature, kind in _SIGNATURES.items() if head.startswith(signature)), None):
        return kind
    # Without marks, zeros and space, whatever the encoding.
    start = head.translate(None, b"\xef\xbb\xbf\xff\xfe\0 \t\r\n").lower()
    if start.startswith((b"<!doctypehtml", b"<html", b"<table")):
        return ".html"
    if start.startswith(b"mime-version:"):
        return ".eml"
    if not file.kind and start.startswith((b'{"', b'["', b"[{", b"[]")):
        return ".json"
    return ".tsv" if file.kind == ".xls" else ".txt"


def _kind_of_zip(file: File, head: bytes) -> str:
    for name, kind in _OPENDOCUMENT.items():
        if b"vnd.oasis.opendocument." + name in head:
            return kind
    with suppress(zipfile.BadZipFile, ValueError, NotImplementedError):
        parts = zipfile.ZipFile(file.data).namelist()
        for opening, kind in _ZIP_PARTS.items():
            if any(part.startswith(opening) for part in parts):
                return kind
    return file.kind if file.kind in REPLACEMENTS else ".zip"
