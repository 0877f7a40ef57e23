"""Timing contenders in turns, each in a process of its own.

Every process gets the allocator's settings that our command gives itself, unless it is to run as installed.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import re
import signal
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any
from unittest import mock

from flaxformer_lite.__main__ import HUGE_PAGES
from flaxformer_lite.hardware.process import keep_freed_memory

Work = Callable[..., Any]
Contender = Callable[[], Work]
"""Prepares, in the contender's process, and returns the work to be timed."""

AS_INSTALLED = ", as installed"
"""A contender whose name ends in this keeps glibc's own settings."""

_work: Work


@dataclasses.dataclass(frozen=True)
class Result:
    seconds: float
    """The median turn."""
    first: float
    """The first turn, which compiles. It is not part of the median."""
    output: Any


@contextlib.contextmanager
def new_process(name: str) -> Iterator[ProcessPoolExecutor]:
    is_tuned = not name.endswith(AS_INSTALLED)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        with mock.patch.dict(os.environ, HUGE_PAGES if is_tuned else {}, HF_HUB_DISABLE_TELEMETRY="1"):
            process.submit(keep_freed_memory if is_tuned else os.getpid).result()
        yield process


def alone(function: Callable[..., Any], *arguments: Any, name: str = "") -> Any:
    with new_process(name) as process:
        return process.submit(function, *arguments).result()


def contest(
    contenders: Mapping[str, Contender],
    rounds: int,
    cases: Sequence[Any],
    *,
    compile_together: bool = False,
) -> list[dict[str, Result]]:
    """For each case, which the work takes as its argument, every contender's result.

    With `compile_together`, they prepare and take their first turns at once, as suits many cores.
    """
    results = []
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(new_process(name)) for name in contenders}

        def each(
            function: Callable[[Any], Any], arguments: Mapping[str, Any], at_once: bool
        ) -> dict[str, Any]:
            jobs = (process.submit(function, arguments[name]) for name, process in processes.items())
            return dict(
                zip(processes, (job.result() for job in (list(jobs) if at_once else jobs)), strict=True)
            )

        each(_prepare, contenders, compile_together)
        for case in cases:
            print("Compiling and warming up.", file=sys.stderr)
            first = each(_turn, same := dict.fromkeys(contenders, case), compile_together)
            print("Timing. Keep the machine idle.", file=sys.stderr)
            turns = [each(_turn, same, False) for _ in range(rounds)]
            medians = {name: statistics.median(turn[name][0] for turn in turns) for name in contenders}
            results.append({name: Result(medians[name], *first[name]) for name in contenders})
        print("Timed.", file=sys.stderr)
    return results


def in_slices(contenders: Mapping[str, Contender], case: Any) -> dict[str, Result]:
    """For long work that cannot pause itself: each process runs for a second while the others are stopped."""
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(new_process(name)) for name in contenders}
        for name, process in processes.items():
            process.submit(_prepare, contenders[name]).result()
        ids = {name: process.submit(os.getpid).result() for name, process in processes.items()}
        for each in ids.values():
            os.kill(each, signal.SIGSTOP)
            stack.callback(os.kill, each, signal.SIGCONT)
        turns = {name: process.submit(_turn, case) for name, process in processes.items()}
        seconds = dict.fromkeys(contenders, 0.0)
        while unfinished := [name for name, turn in turns.items() if not turn.done()]:
            for name in unfinished:
                start = time.perf_counter()
                os.kill(ids[name], signal.SIGCONT)
                wait([turns[name]], timeout=1)
                os.kill(ids[name], signal.SIGSTOP)
                seconds[name] += time.perf_counter() - start
    return {name: Result(seconds[name], seconds[name], turn.result()[1]) for name, turn in turns.items()}


def _prepare(contender: Contender) -> None:
    global _work
    _work = contender()


def _turn(case: Any) -> tuple[float, Any]:
    time.sleep(0.05)  # The last contender's threads spin for a while before they sleep.
    start = time.perf_counter()
    output = _work(case)
    return time.perf_counter() - start, output


def tuned_jax() -> None:
    """The command's settings, without its compilation cache, which would hide the time to compile."""
    import jax

    import flaxformer_lite as fl

    jax.config.update("jax_enable_compilation_cache", False)
    fl.setup()


def resident_bytes(*, peak: bool) -> int:
    """On Linux. Unlike `getrusage`, this does not inherit the parent's peak."""
    status = Path("/proc/self/status").read_text()
    return 1024 * int(re.findall(rf"Vm{'HWM' if peak else 'RSS'}:\s*(\d+)", status)[0])


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(map(str, line))} |" for line in lines), sep="\n", flush=True)
