"""A stand-in for Google Cloud Storage on loopback, which the real clients talk to.

It has whole objects with generations, and no folders, appends, locks or renames.
`python -m tests.bucket ARGS` is the `ed-jax` command, for a process with `Bucket.env`.
"""

import base64
import email
import hashlib
import http.server
import itertools
import json
import threading
import urllib.parse

import google_crc32c

NAME = "bucket"


class Bucket(http.server.ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects, self.generations, self.uploads = {}, {}, {}
        self.faults = iter(())  # The statuses of the next downloads; 0 is no fault.
        self.counter, self.lock = itertools.count(1), threading.Lock()
        self.url = f"http://127.0.0.1:{self.server_port}"
        # Each client gets this address and made-up credentials, so that none searches for any.
        self.env = {
            "STORAGE_EMULATOR_HOST": self.url,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": self.url,
        }
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        """Killed clients hang up in the middle of a request."""

    def put(self, name, content):
        self.objects[name], self.generations[name] = content, next(self.counter)
        return self.describe(name)

    def describe(self, name):
        content = self.objects[name]
        return {
            "kind": "storage#object", "bucket": NAME, "name": name, "size": str(len(content)),
            "generation": str(self.generations[name]), "metageneration": "1",
            "updated": "2026-01-01T00:00:00.000Z", "timeCreated": "2026-01-01T00:00:00.000Z",
            "md5Hash": base64.b64encode(hashlib.md5(content).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.Checksum(content).digest()).decode(),
        }  # fmt: skip

    def upload(self, folder, prefix):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def download(self, prefix, folder):
        for name, content in list(self.objects.items()):
            if name.startswith(f"{prefix}/") and not name.endswith("/"):
                path = folder / name.removeprefix(f"{prefix}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)
        return folder


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def respond(self):
        url = urllib.parse.urlsplit(self.path)
        size = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(size)
        if len(body) < size:  # An upload that was cut off leaves nothing.
            return
        with self.server.lock:
            status, content, headers = self.answer(
                url.path.partition("/b/")[2], dict(urllib.parse.parse_qsl(url.query)), body
            )
        if status >= 400:
            content = {"error": {"code": status, "message": http.HTTPStatus(status).phrase}}
        content = json.dumps(content).encode() if isinstance(content, dict) else content
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = respond

    def answer(self, path, query, body):
        bucket, _, rest = path.partition("/")
        name = query.get("name") or urllib.parse.unquote(rest[2:])
        store = self.server
        if bucket != NAME:
            return 401 if bucket == "private" else 404, b"", {}
        generation = str(store.generations[name] if name in store.objects else 0)
        if query.get("ifGenerationMatch", generation) != generation:
            return 412, b"", {}
        if self.command in ("POST", "PUT"):
            return self.write(name, query, body)
        if not rest:
            return 200, {"kind": "storage#bucket", "name": NAME}, {}
        if not name:
            return 200, self.listing(query), {}
        if name not in store.objects:
            return 404, b"", {}
        if self.command == "DELETE":
            del store.objects[name]
            return 204, b"", {}
        if query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}
        if query.get("alt") != "media":
            return 200, store.describe(name), {}
        return self.download(name, generation)

    def download(self, name, generation):
        store = self.server
        if fault := next(store.faults, 0):
            return fault, b"", {}
        content, headers = store.objects[name], {"x-goog-generation": generation}
        if "Range" not in self.headers:
            return 200, content, headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        rows = range(len(content))
        rows = rows[int(first) : int(last or len(content)) + 1] if first else rows[-int(last) :]
        if not rows:
            return 416, b"", {}
        headers["Content-Range"] = f"bytes {rows[0]}-{rows[-1]}/{len(content)}"
        return 206, content[rows.start : rows.stop], headers

    def write(self, name, query, body):
        store = self.server
        if "upload_id" in query:
            name, parts = store.uploads[query["upload_id"]]
            parts.append(body)
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", {"Range": f"bytes=0-{sum(map(len, parts)) - 1}"}
            body = b"".join(parts)
        elif query["uploadType"] == "resumable":
            number = str(next(store.counter))
            store.uploads[number] = name or json.loads(body)["name"], []
            location = f"{store.url}/upload/storage/v1/b/{NAME}/o?upload_id={number}"
            return 200, b"", {"Location": location}
        elif query["uploadType"] == "multipart":
            header = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            parts = email.message_from_bytes(header + body).get_payload()
            metadata, body = (part.get_payload(decode=True) for part in parts)
            name = json.loads(metadata)["name"]
        return 200, store.put(name, body), {}

    def listing(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name in sorted(self.server.objects):
            within = query.get("startOffset", "") <= name < query.get("endOffset", "\uffff")
            if within and name.startswith(prefix):
                head, slash, _ = name.removeprefix(prefix).partition("/")
                if slash and query.get("delimiter"):
                    folders.add(f"{prefix}{head}/")
                else:
                    items.append(self.server.describe(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}


if __name__ == "__main__":
    from orbax.checkpoint._src.path import gcs_utils

    from ed_jax.runs import lock
    from experiments import cli

    # Orbax would ask Google, at a fixed address, what kind of bucket this is.
    gcs_utils._get_bucket_info = lambda name: gcs_utils._BucketInfo()
    lock.RENEW_EVERY = 1.0
    cli.main()
