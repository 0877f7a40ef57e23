"""Comparing formulas with Math-Verify.

It limits its time by signals, which only a main thread gets, and a model may well write 9^{9^{9^9}}. So it
runs in a process of its own, whichever thread asks.
"""

import functools
import json
import subprocess
import sys
import threading

from flaxformer_lite.errors import UserError, import_extra

_WORKER = """
import json, sys
from math_verify import parse, verify
answers, sys.stdout = sys.stdout, sys.stderr
for line in sys.stdin:
    expected, said = (parse("\\\\boxed{%s}" % text) for text in json.loads(line))
    print(int(verify(expected, said)), file=answers, flush=True)
"""
_LOCK = threading.Lock()


def require_math_verify(reason: str = "") -> None:
    try:
        import_extra("math_verify", "math")
    except UserError as error:
        raise UserError(f"{reason} {error.wording}") from error


@functools.lru_cache(maxsize=2**12)
def are_equal(expected: str, said: str) -> bool:
    """Say whether two formulas in LaTeX have the same value. One that takes seconds to compute has not."""
    with _LOCK:
        worker = _worker()
        assert worker.stdin and worker.stdout
        try:
            print(json.dumps([expected, said]), file=worker.stdin, flush=True)
            if not (answer := worker.stdout.readline()):
                raise RuntimeError(f"Math-Verify stopped with the status {worker.wait()}")
        except BaseException:  # An answer that comes late must not be taken for the next one.
            worker.kill()
            _worker.cache_clear()
            raise
    return answer.strip() == "1"


@functools.cache
def _worker() -> "subprocess.Popen[str]":
    """Start the process. It ends when its input closes, and its own session spares it Ctrl-C."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", _WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL, text=True, start_new_session=True,
    )  # fmt: skip
