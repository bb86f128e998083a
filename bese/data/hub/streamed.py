"""Any dataset that the `datasets` library can stream, as a corpus."""

import logging
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from bese.data.building.corpus import Corpus, file_identity
from bese.data.building.workspace import InterruptedRun
from bese.data.official import OFFICIAL_VAL_DOCUMENTS
from bese.data.reading.inputs import list_files
from bese.data.reading.records import FieldNames, RecordError, as_fields, column_of, record_text
from bese.errors import BeseError, first_line
from bese.text_files import refuse_lfs_file

_MOST_WAITS = 5  # for a rate limit, with no row read between them
_WINDOW = 300  # seconds in which the Hub counts requests
_log = logging.getLogger(__name__)


def _rate_limit_seconds(error: BaseException | None) -> int | None:
    """How long the Hub asks us to stay away, if a rate limit is what lies behind an error."""
    from huggingface_hub.errors import HfHubHTTPError
    from huggingface_hub.utils import parse_ratelimit_headers

    while error is not None:
        if isinstance(error, HfHubHTTPError) and error.response.status_code == 429:
            limit = parse_ratelimit_headers(error.response.headers)
            return 1 + (limit.reset_in_seconds if limit else _WINDOW)
        error = error.__cause__ or error.__context__
    return None


class HubDataset(Corpus):
    """The first `val_documents` rows are validation. A position counts rows."""

    def __init__(
        self,
        name: str,
        subset: str | None,
        split: str,
        revision: str | None,
        field: FieldNames,
        val_documents: int | None,
    ) -> None:
        if val_documents is not None and val_documents < 1:
            raise BeseError(f"--val-documents is {val_documents}. Give 1 or more.")
        self._name, self._subset, self._split = name, subset, split
        self._fields, self._val_documents = as_fields(field), val_documents or 0
        self._revision, version, self._waits = None, None, 0
        if Path(name).is_dir():
            version, name = file_identity(list_files(name)), Path(name).resolve().name
        else:
            self._revision = self._commit(revision)
        self.description = " ".join(filter(None, (name, subset, f"({split})")))
        self.identity = [self.description, version, self._revision, self._fields, val_documents]

    def _wait_or_stop(self, error: Exception) -> None:
        """The libraries wait out a rate limit on a file, but not one on the Hub's API."""
        seconds = _rate_limit_seconds(error)
        if seconds is None:
            raise InterruptedRun(
                f"cannot read the dataset {self._name}: {first_line(error)[:300].rstrip('.')}. "
                "Check --dataset, --subset, --split and the network; the same command then resumes."
            ) from None
        if self._waits == _MOST_WAITS:
            raise InterruptedRun(
                f"cannot read the dataset {self._name}: the Hub's rate limit (429) does not lift. "
                "Set HF_TOKEN for a higher one, or wait; the same command then resumes."
            ) from None
        self._waits += 1
        _log.warning("Rate limited. Waiting %d s for the Hub to serve %s.", seconds, self._name)
        time.sleep(seconds)

    def _commit(self, revision: str | None) -> str | None:
        from huggingface_hub import HfApi

        while True:
            try:
                return HfApi().dataset_info(self._name, revision=revision, timeout=30).sha
            except Exception as error:  # each HTTP client has a family of its own
                self._wait_or_stop(error)

    def _records(self, start: int) -> Iterator[dict[str, Any]]:
        import datasets

        if Path(self._name).is_dir():  # of a clone, only this split need have been fetched
            files = datasets.load_dataset_builder(self._name, self._subset).config.data_files or {}
            for path in filter(Path.is_file, map(Path, files.get(self._split, ()))):
                refuse_lfs_file(path)
        rows = datasets.load_dataset(
            self._name, self._subset, split=self._split, revision=self._revision, streaming=True
        )
        # Other columns may be costly to decode, as images are.
        if names := rows.column_names:
            rows = rows.select_columns([*{column_of(names, field) for field in self._fields}])
        return iter(rows.skip(start) if start else rows)

    def _documents(self, row: int) -> Iterator[tuple[str, int]]:
        while True:
            try:
                for record in self._records(row):
                    yield record_text(record, self._fields), row + 1
                    row, self._waits = row + 1, 0
                return
            except RecordError as error:
                raise BeseError(f"{self._name}, row {row + 1:,}: {error}") from None
            except BeseError:
                raise
            except Exception as error:  # datasets passes on those of every library beneath it
                self._wait_or_stop(error)

    def _usual_validation(self) -> int:
        """As many rows as the challenge has, or 1% where that would be over a fifth of them."""
        enough = 5 * OFFICIAL_VAL_DOCUMENTS
        rows = sum(1 for _ in islice(self._documents(0), enough))
        return OFFICIAL_VAL_DOCUMENTS if rows == enough else max(1, rows // 100)

    def validation(self, scratch: Path) -> Iterator[str]:
        self._val_documents = self._val_documents or self._usual_validation()
        documents, found = self._documents(0), 0
        for text, _ in islice(documents, self._val_documents):
            found += 1
            yield text
        if not next(documents, None):
            raise BeseError(
                f"{self._name} has {found:,} documents, and validation takes the first "
                f"{self._val_documents:,}. Leave some for training with --val-documents."
            )

    def training(self, position: int) -> Iterator[tuple[str, int]]:
        return self._documents(position or self._val_documents)
