"""A web server on loopback that sends ranges, keeps a log and fails on request. It also imitates the hub."""

import contextlib
import gzip
import hashlib
import http.server
import json
import random
import re
import threading
import urllib.parse

from tests.helpers import story


class Files(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *_):
        pass

    def reply(self, status, body=b"", *, cut=False, **headers):
        self.send_response(status)
        for name, value in ({"Content_Length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else body[: len(body) // 2] if cut else body)
        self.close_connection = self.close_connection or cut

    def send_file(self, name):
        server, path = self.server, self.server.folder / name
        fault = server.fault(self.command, name)
        if isinstance(fault, int) or not path.exists():
            return self.reply(fault or 404, server.refusal, Retry_After=0, **server.refusal_headers)
        if path.is_dir():
            links = "".join(f'<a href="{each.name}">{each.name}</a>' for each in path.iterdir())
            return self.reply(200, links.encode(), Content_Type="text/html")
        content = path.read_bytes()
        headers = dict(ETag=f'"{server.etag(path)}"', cut=fault == "drop")
        if server.gzips(self):
            return self.reply(200, gzip.compress(content), Content_Encoding="gzip", **headers)
        asked = server.ranges and re.match(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        start, stop = (
            (int(asked[1]), min(int(asked[2] or 2**60) + 1, len(content))) if asked else (0, len(content))
        )
        server.log += [(name, start, stop)] * (self.command == "GET")
        headers |= {"Content_Range": f"bytes {start}-{stop - 1}/{len(content)}"} if asked else {}
        self.reply(206 if asked else 200, content[start:stop], **headers)

    def as_json(self, value):
        self.reply(200, json.dumps(value).encode(), Content_Type="application/json")

    def entry(self, path):
        name = path.relative_to(self.server.folder).as_posix()
        if path.is_dir():
            return dict(type="directory", path=name, oid="0")
        return dict(
            type="file", path=name, size=path.stat().st_size, oid=hashlib.sha1(path.read_bytes()).hexdigest()
        )

    def do_GET(self):
        path, _, query = urllib.parse.unquote(self.path).partition("?")
        if found := re.match(r"/api/datasets/me/data/tree/main/?(.*)", path):
            folder = self.server.folder / found[1]
            if not folder.is_dir():
                return self.reply(404, X_Error_Code="EntryNotFound")
            return self.as_json(
                [
                    self.entry(p)
                    for p in sorted(folder.glob("**/*" if "recursive=true" in query.lower() else "*"))
                ]
            )
        if path.startswith("/api/datasets/me/data"):
            return self.as_json(dict(id="me/data", sha="a" * 40))
        if path.startswith("/api/"):
            return self.reply(401, X_Error_Code="RepoNotFound")
        self.send_file(path.removeprefix("/datasets/me/data/resolve/main").lstrip("/"))

    do_HEAD = do_GET

    def do_POST(self):
        form = urllib.parse.parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.as_json([self.entry(p) for name in form["paths"] if (p := self.server.folder / name).exists()])


@contextlib.contextmanager
def web_server(folder, handler=Files):
    """Set its `fault` to a function of the method and the name, which gives a status, "drop" or None."""
    http.server.ThreadingHTTPServer.request_queue_size = 128
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.folder, server.log, server.ranges, server.fault = folder, [], True, lambda *_: None
        server.gzips, server.refusal, server.refusal_headers = lambda request: False, b"", {}
        server.etag = lambda path: hashlib.md5(path.read_bytes()).hexdigest()
        server.address, server.handle_error = f"http://127.0.0.1:{server.server_port}", lambda *_: None
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def nginx_etag(path):
    return f"{int(path.stat().st_mtime):x}-{path.stat().st_size:x}"


def documents(shard, count=12):
    """Each says where it lies, and has a length of its own."""
    chance = random.Random(shard)
    return [f"<{shard}.{n}> {story(chance.random(), chance.randint(1, 4))}" for n in range(count)]


def write_shards(folder, shards, count=12):
    folder.mkdir(parents=True, exist_ok=True)
    for shard in range(shards):
        lines = (json.dumps({"text": text}) + "\n" for text in documents(shard, count))
        (folder / f"{shard:03}.jsonl").write_text("".join(lines))
    return folder


def first_pass(stream):
    """Every document that the lanes of a stream give before they begin again."""
    documents = []
    for lane in range(stream.documents.plan.lanes):
        for number in range(10**6):
            with stream.documents.visit(0, lane, number) as visit:
                if visit.epoch:
                    break
                documents += [document for read in visit.blocks for document in read()]
    return documents
