"""Where the command starts, before anything large is imported."""

import contextlib
import os
import sys

HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}


def _restart_with_huge_pages() -> None:
    """XLA maps a step's scratch memory afresh each time. In 4 kB pages, that can take as long as the step.

    glibc reads the setting only when a process starts.
    """
    # The second variable prevents a loop where the loader removes the first, as for a privileged Python.
    if {"GLIBC_TUNABLES", "FLAXFORMER_LITE_RESTARTED"} & os.environ.keys():
        return
    with contextlib.suppress(OSError), open("/sys/kernel/mm/transparent_hugepage/enabled", "rb") as mode:
        if b"[madvise]" in mode.read():
            environment = os.environ | HUGE_PAGES | {"FLAXFORMER_LITE_RESTARTED": "1"}
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], environment)


def start() -> None:
    _restart_with_huge_pages()
    from flaxformer_lite.cli.main import main

    main()


if __name__ == "__main__":
    start()
