"""Files at an address, through fsspec: listed, read in ranges, and asked for again when a server fails."""

import collections
import contextlib
import contextvars
import fnmatch
import functools
import io
import logging
import os
import re
import tempfile
import threading
import weakref
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import fsspec

from flaxformer_lite.addresses import is_remote, is_web, redacted_text, shown
from flaxformer_lite.errors import UserError, import_extra, missing_extra

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

WAITS: tuple[float, ...] = (0.5, 1, 2, 4, 8, 15, 30, 60, 60)
"""The seconds between attempts. A server that has never answered gets only the first three."""
HEAD, TAIL, FEW = 2**18, 2**16, 32
_CHECKSUMS = ("md5Hash", "crc32c", "blob_id", "ETag")
_TIMES = ("Last-Modified", "mtime", "created")
_EXTRAS = {"s3": "s3", "gs": "gcs", "gcs": "gcs", "hf": "pretrained"}
_LOG_IN = {
    "s3": ". For a public bucket, set the environment variable FSSPEC_S3_ANON=true",
    "hf": ". If it is gated or private, ask for access on its page, then log in with: hf auth login",
}

_answered: set[str] = set()
unwanted = contextvars.ContextVar("unwanted", default=threading.Event())  # noqa: B039
"""A thread that reads ahead has its own event here. Once it is set, the thread stops trying again."""


class RemoteError(UserError):
    """A server failed for good."""


class Stamp(NamedTuple):
    """What a file system says of a file's content: a checksum if it has one, and otherwise a time."""

    size: int | None
    kind: str
    value: str

    @classmethod
    def of(cls, info: Mapping[str, Any]) -> "Stamp":
        kind = next((name for name in (*_CHECKSUMS, *_TIMES) if info.get(name)), "")
        # Google's storage lists the size that it keeps such an object in, and sends it unpacked.
        size = None if info.get("contentEncoding") == "gzip" else info.get("size")
        return cls(size, kind, str(info.get(kind, "")).strip('"'))

    @property
    def is_checksum(self) -> bool:
        """Say whether this is a hash of the content.

        An ETag counts only if it looks like a hash. Those of nginx and Apache hold the file's time.
        """
        if self.kind == "ETag":
            return re.fullmatch(r"[0-9a-f]{32,}(-\d+)?", self.value) is not None
        return self.kind in _CHECKSUMS


def file_system(address: str) -> Any:
    protocol = address.partition("://")[0] if is_remote(address) else "file"
    options: dict[str, Any] = {} if protocol == "hf" else {"use_listings_cache": False}
    if is_web(address):
        import aiohttp

        patience = aiohttp.ClientTimeout(sock_connect=30, sock_read=60)
        plain = {"Accept-Encoding": "identity"}  # A range of a compressed reply cannot be unpacked.
        options["client_kwargs"] = dict(timeout=patience, trust_env=True, headers=plain)
    if protocol == "file":
        options["auto_mkdir"] = True
    if protocol == "hf":
        import_extra("huggingface_hub", "pretrained")
    try:
        return fsspec.filesystem(protocol, **options)
    except ImportError as error:
        if protocol in _EXTRAS:
            raise missing_extra(f"a client for {protocol}://", _EXTRAS[protocol]) from error
        raise UserError(f"Cannot open {shown(address)}: {error}") from error
    except ValueError as error:
        raise UserError(f"Cannot open {shown(address)}: {error}.") from error


def retried(address: str, action: Callable[[], Result], *, verb: str = "read") -> Result:
    server = "/".join(address.split("/")[:3])
    waits = iter(WAITS if server in _answered else WAITS[:3])
    while True:
        try:
            result = action()
        except UserError:
            raise
        except Exception as error:  # Each client has exceptions of its own.
            cause, may_pass, asked = _diagnosis(error, address)
            if not may_pass or (wait := next(waits, None)) is None:
                tries = ", again and again" if may_pass else ""
                # The client's own exception holds the whole address, and a traceback would print it.
                raise RemoteError(f"Cannot {verb} {shown(address)}{tries}: {cause}.") from None
            if (wait := max(wait, min(asked, 300))) >= 8:
                logger.warning(f"Cannot {verb} {shown(address)} ({cause}). Trying again in {wait:g} s.")
            if unwanted.get().wait(wait):
                raise RemoteError(f"{shown(address)} is no longer needed.") from None
        else:
            _answered.add(server)
            return result


def _diagnosis(error: BaseException, address: str) -> tuple[str, bool, float]:
    """Return the cause, whether it may pass, and the seconds that the server asked us to wait."""
    if isinstance(error, FileNotFoundError) and is_web(address) and error.__cause__:
        error = error.__cause__  # fsspec calls every failure to get a file's size a missing file.
    reply = getattr(error, "response", error)
    status = (
        getattr(reply, "status", None) or getattr(reply, "status_code", None) or getattr(error, "code", 0)
    )
    protocol = address.partition("://")[0]
    words = redacted_text(str(getattr(error, "strerror", None) or error).replace(address, shown(address)))
    if found := re.match(r"(Forbidden|Bad Request): .*\n|(?=Bucket is requester pays)", words):
        status, words = 403 if found[1] == "Forbidden" else 400, words[found.end() :]  # From gcsfs.
    words = words.partition("\n")[0][:400].rstrip(".")
    reason = f" ({words})" if words and protocol in ("gs", "gcs", "s3") else ""
    if isinstance(error, FileNotFoundError | IsADirectoryError) or status == 404:
        return "it is not there" + (_LOG_IN["hf"] if protocol == "hf" and error.__cause__ else ""), False, 0
    if isinstance(error, PermissionError) or status in (401, 403) or "Credential" in type(error).__name__:
        return f"access is denied, or credentials are missing{reason}{_LOG_IN.get(protocol, '')}", False, 0
    if isinstance(status, int) and status >= 400:
        headers = getattr(reply, "headers", None) or {}  # The hub gives its wait in RateLimit.
        asked = re.search(
            r"(?:^|t=)(\d+)(?:$|[;,])", headers.get("Retry-After") or headers.get("RateLimit", "")
        )
        return (
            f"status {status}{reason}",
            status in (408, 429) or status >= 500,
            int(asked[1]) if asked else 0,
        )
    return words or type(error).__name__, is_remote(address), 0


def _name_of(address: str) -> str:
    """Name a file without its secrets. /get?file=a.csv is called /get.csv, since the suffix is its format."""
    name, query = shown(address), address.partition("?")[2] if is_web(address) else ""
    suffix = re.search(
        r"\.(csv|tsv|jsonl?|ndjson|parquet)(\.(gz|bz2|xz|zstd?))?(?=&|$)", query, re.IGNORECASE
    )
    return name + suffix[0] if suffix and not name.lower().endswith(suffix[0].lower()) else name


class RemoteFile:
    """A file at an address or a local path. Nothing is asked of the server until it is needed."""

    def __init__(self, address: str, info: Mapping[str, Any] | None = None) -> None:
        self.address, self.name = address, _name_of(address)
        self.stamp = Stamp.of(info) if info and info.get("size") is not None else None
        self._lock = threading.Lock()
        self._copy: Callable[[], _Copy | None] = lambda: None

    def look(self) -> Stamp:
        """Ask the server for the stamp as it is now."""
        # Without `expand_info`, the hub's client leaves out the checksum.
        fresh = dict(refresh=True, expand_info=True) if self.address.startswith("hf://") else {}
        return Stamp.of(retried(self.address, lambda: file_system(self.address).info(self.address, **fresh)))

    def known_stamp(self) -> Stamp:
        self.stamp = self.stamp or self.look()
        return self.stamp

    def download(self, path: Path, callback: Any = None) -> None:
        def attempt() -> None:
            file_system(self.address).get_file(
                self.address, str(path), callback=callback or fsspec.Callback()
            )
            if self.known_stamp().size not in (None, path.stat().st_size):
                raise OSError("it came with another size than was listed")

        retried(self.address, attempt)

    def temporary_copy(self) -> "_Copy":
        """Return a copy that all readers share, and that is deleted when the last has done."""
        with self._lock:
            if (copy := self._copy()) is None:
                self.download((copy := _Copy()).path)
                self._copy = weakref.ref(copy)
            return copy


class _Copy:
    def __init__(self) -> None:
        folder = tempfile.TemporaryDirectory(prefix="flaxformer-lite-")
        self.path = Path(folder.name, "copy")
        weakref.finalize(self, folder.cleanup)


class Ranges:
    """This reads byte ranges of a file. From a server that sends none, the file is downloaded whole."""

    def __init__(self, file: RemoteFile) -> None:
        self.file, size = file, file.known_stamp().size
        self._copy = None if size is not None else file.temporary_copy()
        self.size = self._copy.path.stat().st_size if self._copy else size or 0
        self._open: Any = None
        self._head = b""

    def read(self, start: int, length: int) -> bytes:
        """Read `length` bytes, or fewer at the end of the file. Its head is kept, as readers peek at it."""
        length = max(min(length, self.size - start), 0)
        if start + length > HEAD or (start and not self._head):
            return self._fetched(start, length) if length else b""
        self._head = self._head or (self._fetched(0, min(HEAD, self.size)) if length else b"")
        return self._head[start : start + length]

    def _fetched(self, start: int, length: int) -> bytes:
        def attempt() -> bytes:
            try:
                if len(data := self._read(start, length)) > length:
                    raise ValueError("it ignores range requests")  # fsspec takes a short gzip for a range.
            except ValueError as error:
                if "range requests" not in str(error):
                    raise
                self.close()
                self._copy = self.file.temporary_copy()
                data = self._read(start, length)
            except Exception:
                self.close()
                raise
            if len(data) != length:
                raise OSError("it ended early")
            return data

        return retried(self.file.address, attempt)

    def _read(self, start: int, length: int) -> bytes:
        if self._open is None:
            address = str(self._copy.path) if self._copy else self.file.address
            known = {"size": self.size} if is_web(address) else {}
            self._open = file_system(address).open(address, "rb", cache_type="none", **known)
        self._open.seek(start)
        return self._open.read(length)

    def checksum_of_ends(self) -> int:
        """Hash the first and last bytes. A gzip's end has its checksum, and a Parquet file's its index."""
        head = self.read(0, HEAD)
        return zlib.crc32(head + self.read(max(len(head), self.size - TAIL), TAIL))

    def as_file(self, buffer: int) -> IO[bytes]:
        return io.BufferedReader(_Cursor(self), buffer)

    def close(self) -> None:
        opened, self._open = self._open, None
        if opened is not None:
            opened.close()


class _Cursor(io.RawIOBase):
    def __init__(self, ranges: Ranges) -> None:
        self._ranges, self._at = ranges, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = offset + (0, self._at, self._ranges.size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._ranges.read(self._at, len(buffer) if self._at else min(len(buffer), HEAD))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def without_copies(files: Sequence[RemoteFile], others: Sequence[RemoteFile]) -> list[RemoteFile]:
    """Return the `files` that are none of the `others`, by their sizes and both their ends.

    Of many remote files, only those that have the name or the listed checksum of another are asked for.
    """

    @functools.cache
    def ends(file: RemoteFile) -> int:
        with contextlib.closing(Ranges(file)) as ranges:
            return ranges.checksum_of_ends()

    names, by_size = {os.path.basename(file.name) for file in others}, collections.defaultdict(list)
    for file in others:
        by_size[file.known_stamp().size].append(file)
    stamps = {file.stamp for file in others if file.known_stamp().is_checksum}

    def is_copy(file: RemoteFile) -> bool:
        is_likely = os.path.basename(file.name) in names or file.stamp in stamps
        if is_remote(file.address) and len(files) > FEW and not is_likely:
            return False
        return any(ends(file) == ends(other) for other in by_size[file.known_stamp().size])

    return [file for file in files if not (others and is_copy(file))]


def matching(pattern: str) -> list[RemoteFile]:
    """List the files that a pattern with `*` names, and those in the folders that it names."""
    system = file_system(pattern)
    if is_web(pattern):  # By the links on its folder's page. fsspec's own search would hide a failed request.
        if "?" in pattern:
            raise UserError(f"In {shown(pattern)}, a * cannot go with a query. Use a range: {{000..127}}.")
        folder = pattern.rpartition("/")[0] + "/"
        if "*" in folder:
            raise UserError(
                f"In {shown(pattern)}, only the file's name may hold a *. Use a range: {{000..127}}."
            )
        links = retried(folder, lambda: system.ls(folder, detail=False))
        wanted = [link for link in links if fnmatch.fnmatchcase(link, pattern) and not link.endswith("/")]
        return list(map(RemoteFile, sorted(wanted)))
    found = retried(pattern, lambda: system.glob(pattern, detail=True))
    for folder in [path for path, info in found.items() if info["type"] == "directory"]:
        found |= retried(pattern, functools.partial(system.find, folder, detail=True))
    if not found and pattern.startswith("hf://"):  # `glob` hides that the repository is out of reach.
        retried(pattern, lambda: system.resolve_path(pattern))
    return _files(pattern, found)


def files_under(address: str) -> list[RemoteFile]:
    """List the files in a folder of a bucket or a repository, or the one file that the address names."""
    system = file_system(address)
    return _files(address, retried(address, lambda: system.find(address, detail=True)))


def _files(address: str, found: Mapping[str, Mapping[str, Any]]) -> list[RemoteFile]:
    protocol = re.split(r"(?<=://)(?!/)|(?<=:///)", address)[0]
    return [
        RemoteFile(protocol + path.lstrip("/"), info)
        for path, info in sorted(found.items())
        if info["type"] == "file" and not path.endswith("/")
    ]
