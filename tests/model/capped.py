"""Running commands in a process that has 3 GB of address space, and a few seconds for each."""

import json
import resource
import signal
import sys
from pathlib import Path

from tests.commands import Outcome, bese_lm, run_bese
from tests.model.support import ROOT, finish, start

SECONDS = 20  # of processor time, so that a busy machine fails nothing
CHECK_SECONDS = 120  # a model that loads is also scored and proved by compression


def cap_memory():
    """More only where torch's own libraries take most of that."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    most = max(3 * 10**9, mapped + 10**9)
    resource.setrlimit(resource.RLIMIT_AS, (most, most))


class Hang(BaseException):
    pass


def in_time(program, *arguments):
    def give_up(*_):
        raise Hang

    signal.signal(signal.SIGPROF, give_up)
    signal.setitimer(signal.ITIMER_PROF, CHECK_SECONDS if arguments[0] == "check" else SECONDS)
    try:
        return {"bese": run_bese, "bese-lm": bese_lm}[program](*arguments)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


def capped_outcomes(commands):
    """Of commands such as ["bese-lm", "info", path], all in one capped process."""
    listed = json.dumps(commands, default=str)
    output = finish(start("-m", "tests.model.capped", listed, cwd=ROOT))
    return [Outcome(*each) for each in json.loads(output.splitlines()[-1])]


if __name__ == "__main__":
    cap_memory()
    print(json.dumps([in_time(*command) for command in json.loads(sys.argv[1])]))
