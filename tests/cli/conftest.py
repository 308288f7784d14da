import subprocess
import sys
from typing import NamedTuple

import pytest

from distread.cli import main


class Result(NamedTuple):
    status: int
    out: str
    err: str

    def failure(self):
        """The message, which must be one line and all that was printed."""
        assert (self.status, self.out) == (1, "")
        assert self.err.startswith("distread: ") and self.err.count("\n") == 1
        return self.err


@pytest.fixture
def cli(capsys, s3):
    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Result(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def spawn(s3):
    """For what only a real process shows: pipes, signals and terminals."""
    children = []

    def start(*arguments, **streams):
        command = [sys.executable, "-m", "distread.cli", *map(str, arguments)]
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        children.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, **streams))
        return children[-1]

    yield start
    for child in children:
        with child:
            child.kill()
