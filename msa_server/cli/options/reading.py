"""The flags that say how files are read."""

from dataclasses import dataclass, replace
from typing import Annotated

from msa_server.cli.options.conditions import parse_assignments
from msa_server.cli.options.flags import flag
from msa_server.files.reading import Reading


@dataclass(frozen=True)
class FileOptions:
    """For --corpus as well as for `msa add`."""

    encoding: Annotated[str | None, flag("The encoding of text files, such as cp1250. Default: detected.")] = None
    ocr: Annotated[bool, flag("Read scans and images, if the `ocr` extra is installed.")] = True
    ignore: Annotated[
        bool, flag("In a folder, pass over what .gitignore names, and dependencies, build output and secrets.")
    ] = True

    def reading(self) -> Reading:
        return Reading(encoding=self.encoding, ocr=self.ocr, ignore=self.ignore)


@dataclass(frozen=True)
class AddingOptions:
    stdin_id: Annotated[str, flag("The id of a text on standard input.", "--id")] = Reading.stdin_id
    text_column: Annotated[
        str, flag("The column or key that holds the text. Default: `text`, or else each row is stored whole.")
    ] = Reading.text
    id_column: Annotated[
        str, flag("The column or key that holds the id. Default: `id`, or else rows are numbered.")
    ] = Reading.id
    title_column: Annotated[str, flag("The column or key that holds the title.")] = Reading.title
    format: Annotated[str | None, flag("A file's kind, such as csv, where its name doesn't tell.")] = None
    metadata_column: Annotated[
        list[str] | None, flag("A column or key to keep as metadata. May be repeated.", metavar="NAME")
    ] = None
    metadata: Annotated[
        list[str] | None, flag("Metadata for every document. May be repeated.", metavar="KEY=VALUE")
    ] = None

    def reading(self, files: FileOptions) -> Reading:
        return replace(
            files.reading(),
            id=self.id_column,
            text=self.text_column,
            title=self.title_column,
            metadata_columns=tuple(self.metadata_column or ()),
            metadata=parse_assignments(self.metadata or ()),
            kind=self.format and f".{self.format.lower().removeprefix('.')}",
            stdin_id=self.stdin_id,
        )
