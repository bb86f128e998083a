"""Running `bese` and `bese-lm` in this process."""

import io
import json
import shlex
import sys
from typing import NamedTuple
from unittest.mock import patch

import pytest

import bese.cli


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    def ok(self):
        assert self.status == 0, self.out + self.err
        return self

    def refused(self, *words):
        """One message that has all of `words`, and no traceback."""
        assert self.status not in (0, None)
        assert self.err.count("error: ") == 1, self.err
        assert "Traceback" not in self.err
        for word in words:
            assert word in self.err

    def json(self):
        return json.loads(self.ok().out)

    def merged(self):
        """The status, and all that was printed."""
        return self.status, self.out + self.err


def run_command(name, main, arguments, stdin="", terminal=False):
    """`terminal` makes standard output pass for one."""
    source, out, err = (
        io.TextIOWrapper(io.BytesIO(content), "utf-8", errors, newline="", write_through=True)
        for content, errors in ((stdin.encode(), None), (b"", None), (b"", "backslashreplace"))
    )
    out.isatty = lambda: terminal
    argv = [name, *map(str, arguments)]
    with (
        patch.multiple(sys, argv=argv, stdin=source, stdout=out, stderr=err),
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return Outcome(stop.value.code, out.buffer.getvalue().decode(), err.buffer.getvalue().decode())


def run_bese(*arguments, **options):
    return run_command("bese", bese.cli.main, arguments, **options)


def bese_line(line, stdin="", terminal=False):
    """`run_bese` for arguments as a shell would split them."""
    return run_bese(*shlex.split(line), stdin=stdin, terminal=terminal)


def bese_lm(*arguments, **options):
    from model.cli import main  # the tests of bese do without the model

    return run_command("bese-lm", main, arguments, **options)
