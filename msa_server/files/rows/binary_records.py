"""Records from pickles and Parquet files."""

import pickle
from collections.abc import Iterator
from typing import NoReturn

from msa_core.errors import InvalidArgument, Unsupported, describe
from msa_server.files.opening import File
from msa_server.files.rows.record import Record


class _PlainUnpickler(pickle.Unpickler):
    """Every way for a pickle to run code goes through a class or a function that it names."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it names {module}.{name}, and only lists, dicts, strings and numbers are read")


def read_pickle(file: File) -> Iterator[Record]:
    """The MSA reference's corpus and question files. A pickle can only be read whole."""
    try:
        items = _PlainUnpickler(file.data).load()
    except Exception as error:  # A damaged pickle raises nearly anything.
        raise InvalidArgument(f"can't read {file.name}: {describe(error)}") from None
    if not isinstance(items, list | tuple):
        raise InvalidArgument(f"{file.name} holds a {type(items).__name__}, not a list")
    for index, item in enumerate(items):
        yield Record.of(f"{file.name}, item {index}", item, file.reading.text_column)


def read_parquet(file: File) -> Iterator[Record]:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise Unsupported(f"reading {file.name} needs the `parquet` extra, or `pip install pyarrow`") from None
    try:
        batches = parquet.ParquetFile(file.data).iter_batches(batch_size=256)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield Record.of(f"{file.name}, row {number}", row, file.reading.text_column)
    except (ArrowException, UnicodeError) as error:
        raise InvalidArgument(f"{file.name} isn't a whole Parquet file: {describe(error)}") from None
