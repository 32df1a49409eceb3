"""Real object stores on loopback, from `make .services/ready`. Nothing here uses obstore."""

import base64
import hmac
import http.client
import json
import os
import re
import socket
import subprocess
import tempfile
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from email.utils import formatdate
from pathlib import Path
from urllib.parse import quote, urlencode
from xml.sax.saxutils import escape

from tests.support.front import Front, reply
from tests.support.waiting import eventually, free_port

PROGRAMS = Path(__file__).parents[2] / ".services/bin"
_GOOGLE_PAGE = 100  # Google's holds 1,000, but each upload makes the emulator rewrite its index.
BUCKET, PUBLIC_BUCKET = "models", "public"
VARIABLE_PREFIXES = ("AWS_", "GOOGLE_", "GCE_", "STORAGE_EMULATOR_", "AZURE_", "IDENTITY_")
"""Of all that may lead a client to another service, or to the user's own credentials."""


class Store:
    """Clients reach it through `front`, given `env`. What is put here goes round the front."""

    kind: str  # The scheme of its URIs.
    env: dict[str, str]
    wrong_credential: dict[str, str]  # Each of these two goes on top of `env`.
    anonymous: dict[str, str]
    front: Front

    def fresh_uri(self, bucket=BUCKET):
        return f"{self.kind}://{bucket}/{uuid.uuid4().hex[:8]}/model"

    def put(self, folder, uri=None):
        folder = Path(folder)
        paths = (path for path in folder.rglob("*") if path.is_file())
        return self.put_files({str(p.relative_to(folder)): p.read_bytes() for p in paths}, uri)

    def put_files(self, files, uri=None):
        """From names to bytes. None deletes."""
        uri = uri or self.fresh_uri()
        bucket, _, prefix = uri.partition("://")[2].partition("/")
        with ThreadPoolExecutor(4) as pool:
            keys = [f"{prefix}/{name}".lstrip("/") for name in files]
            list(pool.map(lambda key, data: self._write(bucket, key, data), keys, files.values()))
        return uri


class _S3(Store):
    kind = "s3"

    def __init__(self, port, front, scratch):
        import botocore.auth
        import botocore.credentials

        self._port, self.front = port, front
        keys = botocore.credentials.Credentials("tester", "minio-secret")
        self._signer = botocore.auth.S3SigV4Auth(keys, "s3", "eu-west-1")
        self.env = {
            "AWS_ENDPOINT_URL": front.url,
            "AWS_ACCESS_KEY_ID": keys.access_key,
            "AWS_SECRET_ACCESS_KEY": keys.secret_key,
            "AWS_REGION": "eu-west-1",
            "AWS_CONFIG_FILE": str(scratch / "absent"),
            "AWS_SHARED_CREDENTIALS_FILE": str(scratch / "absent"),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.wrong_credential = {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}
        self.anonymous = {"AWS_SKIP_SIGNATURE": "true"}
        eventually(lambda: _ask(port, "GET", "/minio/health/cluster")[0] == 200, 60)
        for bucket in BUCKET, PUBLIC_BUCKET:
            self._signed("PUT", f"/{bucket}")
        rule = {
            "Effect": "Allow",
            "Principal": "*",
            "Action": ["s3:GetObject", "s3:ListBucket"],
            "Resource": [f"arn:aws:s3:::{PUBLIC_BUCKET}{rest}" for rest in ("", "/*")],
        }
        policy = json.dumps({"Version": "2012-10-17", "Statement": [rule]})
        self._signed("PUT", f"/{PUBLIC_BUCKET}?policy", policy.encode())

    def _write(self, bucket, key, data):
        self._signed("DELETE" if data is None else "PUT", f"/{bucket}/{quote(key)}", data)

    def _signed(self, method, target, data=None):
        from botocore.awsrequest import AWSRequest

        request = AWSRequest(method, f"http://127.0.0.1:{self._port}{target}", data=data)
        self._signer.add_auth(request)
        _do(self._port, method, target, data, dict(request.headers))


class _Azure(Store):
    kind = "az"
    account, key = "tester", base64.b64encode(b"azurite-secret").decode()

    def __init__(self, port, front):
        self._port, self.front = port, front
        self.env = {
            "AZURE_STORAGE_ENDPOINT": f"{front.url}/{self.account}",
            "AZURE_STORAGE_ACCOUNT": self.account,
            "AZURE_STORAGE_KEY": self.key,
            "AZURE_MSI_ENDPOINT": f"{front.url}/no-identity",
        }
        self.wrong_credential = {"AZURE_STORAGE_KEY": base64.b64encode(b"wrong-secret").decode()}
        self.anonymous = {"AZURE_SKIP_SIGNATURE": "true"}
        self._sas = self.sas("rwdlac")
        for bucket, headers in (
            (BUCKET, {}),
            (PUBLIC_BUCKET, {"x-ms-blob-public-access": "container"}),
        ):
            _do(
                port, "PUT", f"/{self.account}/{bucket}?restype=container&{self._sas}", b"", headers
            )

    def sas(self, permissions="rl"):
        """A shared access signature for the whole account."""
        fields = {
            "sp": permissions,
            "ss": "b",
            "srt": "sco",
            "se": "2099-01-01",
            "sv": "2019-12-12",
        }
        signed = "{0}\n{sp}\n{ss}\n{srt}\n\n{se}\n\n\n{sv}\n".format(self.account, **fields)
        digest = hmac.digest(base64.b64decode(self.key), signed.encode(), "sha256")
        return urlencode({**fields, "sig": base64.b64encode(digest)})

    def _write(self, bucket, key, data, **metadata):
        headers = {"x-ms-blob-type": "BlockBlob"}
        headers.update({f"x-ms-meta-{name}": value for name, value in metadata.items()})
        target = f"/{self.account}/{bucket}/{quote(key)}?{self._sas}"
        _do(self._port, "DELETE" if data is None else "PUT", target, data, headers)

    def put_directory(self, uri):
        """As a hierarchical namespace shows one to a HEAD."""
        self._write(*uri.partition("://")[2].split("/", 1), b"", hdi_isfolder="true")


class _Google(Store):
    kind = "gs"
    account = "tester@example.invalid"

    def __init__(self, port, front, scratch):
        self._port, self.front = port, front
        command = ["openssl", "genpkey", "-algorithm", "RSA", "-pkeyopt", "rsa_keygen_bits:2048"]
        key = subprocess.run(command, check=True, capture_output=True, text=True).stdout
        for name, email in ("right", self.account), ("wrong", "nobody@example.invalid"):
            fields = {"client_email": email, "private_key": key, "private_key_id": name}
            (scratch / name).write_text(json.dumps({"type": "service_account", **fields}))
        self.env = {
            "GOOGLE_BASE_URL": front.url,
            "GOOGLE_APPLICATION_CREDENTIALS": str(scratch / "right"),
            "GCE_METADATA_HOST": front.url.removeprefix("http://"),
            "GCE_METADATA_IP": front.url.removeprefix("http://"),
        }
        self.wrong_credential = {"GOOGLE_APPLICATION_CREDENTIALS": str(scratch / "wrong")}
        self.anonymous = {"GOOGLE_SKIP_SIGNATURE": "true"}
        for bucket in BUCKET, PUBLIC_BUCKET:
            body = json.dumps({"name": bucket}).encode()
            _do(port, "POST", "/storage/v1/b", body, {"Content-Type": "application/json"})

    def _write(self, bucket, key, data):
        _google_write(self._port, bucket, key, data)


def _google_write(port, bucket, key, data):
    if data is None:
        _do(port, "DELETE", f"/storage/v1/b/{bucket}/o/{quote(key, safe='')}")
    elif not data:  # The emulator's plain upload fails on an empty body.
        body = f"--cut\r\n\r\n{json.dumps({'name': key})}\r\n--cut\r\n\r\n\r\n--cut--\r\n"
        headers = {"Content-Type": "multipart/related; boundary=cut"}
        target = f"/upload/storage/v1/b/{bucket}/o?uploadType=multipart"
        _do(port, "POST", target, body.encode(), headers)
    else:
        query = urlencode({"uploadType": "media", "name": key})
        headers = {"Content-Type": "application/octet-stream"}
        _do(port, "POST", f"/upload/storage/v1/b/{bucket}/o?{query}", data, headers)


class _GoogleFront(Front):
    """Google's XML API, made from the emulator's JSON one. It checks names, and no signatures.

    Conditions and multipart uploads are this front's own work, and not the emulator's.
    """

    def __init__(self, port):
        self._port = port
        self._uploads = {}
        self._turn = threading.Lock()  # The emulator has one thread, and drops a long queue.
        super().__init__(f"http://127.0.0.1:{port}")

    @contextmanager
    def answer(self, request):
        with self._turn:
            answer = self._translated(request)
        yield answer

    def _translated(self, request):
        bucket, _, key = request.path[1:].partition("/")
        objects = f"/storage/v1/b/{quote(bucket)}/o"
        if bucket == "computeMetadata":
            return reply(404)
        if bucket != PUBLIC_BUCKET and _google_caller(request) != _Google.account:
            return _google_error(403, "AccessDenied")
        if not key:
            return self._page(request.query, objects)
        if bucket not in (BUCKET, PUBLIC_BUCKET):
            return _google_error(404, "NoSuchBucket")
        target = f"{objects}/{quote(key, safe='')}"
        if request.method in ("GET", "HEAD"):
            return self._object(request, target)
        if request.method == "POST" or "uploadId" in request.query:
            return self._multipart(request, bucket, key)
        exists = _ask(self._port, "GET", target)[0] == 200
        if request.method == "DELETE" and not exists:
            return _google_error(404, "NoSuchKey")
        if request.headers.get("x-goog-if-generation-match") == "0" and exists:
            return _google_error(412, "PreconditionFailed")
        _google_write(self._port, bucket, key, request.body if request.method == "PUT" else None)
        return reply(200, {"ETag": '"written"'}) if request.method == "PUT" else reply(204)

    def _multipart(self, request, bucket, key):
        if "uploadId" not in request.query:
            self._uploads[name := uuid.uuid4().hex] = {}
            return _google_result("InitiateMultipartUpload", f"<UploadId>{name}</UploadId>")
        if (parts := self._uploads.get(name := request.query["uploadId"])) is None:
            return _google_error(404, "NoSuchUpload")
        if request.method == "PUT":
            parts[request.query["partNumber"]] = request.body
            return reply(200, {"ETag": '"part"'})
        del self._uploads[name]
        if request.method == "DELETE":
            return reply(204)
        numbers = re.findall(r"<PartNumber>(\d+)<", request.body.decode())
        _google_write(self._port, bucket, key, b"".join(parts[number] for number in numbers))
        return _google_result("CompleteMultipartUpload", '<ETag>"whole"</ETag>')

    def _object(self, request, target):
        status, _, body = _ask(self._port, "GET", target)
        if status != 200:
            return _google_error(404, "NoSuchKey")
        item = json.loads(body)
        headers = {"ETag": _google_etag(item), "Last-Modified": formatdate(usegmt=True)}
        if request.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return _google_error(412, "PreconditionFailed")
        span = {"Range": request.headers["Range"]} if "Range" in request.headers else {}
        status, got, body = _ask(self._port, "GET", f"{target}?alt=media", None, span)
        if "Content-Range" in got:
            headers["Content-Range"] = got["Content-Range"]
        return reply(status, headers, body)

    def _page(self, query, objects):
        asked = {name: query[name] for name in ("prefix", "delimiter") if name in query}
        status, _, body = _ask(self._port, "GET", f"{objects}?{urlencode(asked)}")
        if status != 200:
            return _google_error(404, "NoSuchBucket")
        listing = json.loads(body)
        rows = {
            prefix: f"<CommonPrefixes><Prefix>{escape(prefix)}</Prefix></CommonPrefixes>"
            for prefix in listing["prefixes"]
        }
        for item in listing["items"]:
            rows[item["name"]] = (
                f"<Contents><Key>{escape(item['name'])}</Key><Size>{item['size']}</Size>"
                f"<LastModified>{item['updated']}</LastModified>"
                f"<ETag>{_google_etag(item)}</ETag></Contents>"
            )
        after = bytes.fromhex(query.get("continuation-token", "")).decode()
        names = sorted(name for name in rows if name > after)
        page = "".join(rows[name] for name in names[:_GOOGLE_PAGE])
        if len(names) > _GOOGLE_PAGE:
            token = names[_GOOGLE_PAGE - 1].encode().hex()
            page += f"<NextContinuationToken>{token}</NextContinuationToken>"
        return reply(200, {}, f"<ListBucketResult>{page}</ListBucketResult>".encode())


def _google_caller(request):
    if token := request.headers.get("Authorization"):
        claims = token.split(".")[1:2]
        return claims and json.loads(base64.urlsafe_b64decode(claims[0] + "=="))["iss"]
    return request.query.get("X-Goog-Credential", "").partition("/")[0]


def _google_etag(item):
    return f'"{base64.b64decode(item["md5Hash"]).hex()}"'


def _google_result(kind, fields):
    return reply(200, {}, f"<{kind}Result>{fields}</{kind}Result>".encode())


def _google_error(status, code):
    return reply(status, {}, f"<Error><Code>{code}</Code></Error>".encode())


@contextmanager
def minio():
    port = free_port()
    command = ["minio", "server", "data", "--quiet", "--certs-dir", "certs"]
    env = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": "minio-secret",
        "MINIO_SITE_REGION": "eu-west-1",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    with (
        _running([*command, "--address", f"127.0.0.1:{port}"], env, port) as scratch,
        _stopping(Front(f"http://127.0.0.1:{port}")) as front,
    ):
        yield _S3(port, front, scratch)


@contextmanager
def azurite():
    port = free_port()
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck"]
    with (
        _running(command, {"AZURITE_ACCOUNTS": f"{_Azure.account}:{_Azure.key}"}, port),
        _stopping(Front(f"http://127.0.0.1:{port}")) as front,
    ):
        yield _Azure(port, front)


@contextmanager
def gcs():
    port = free_port()
    command = ["gcp-storage-emulator", "start", "--host", "127.0.0.1", "--port", str(port)]
    with (
        _running([*command, "--in-memory", "--quiet"], {}, port) as scratch,
        _stopping(_GoogleFront(port)) as front,
    ):
        yield _Google(port, front, scratch)


@contextmanager
def _running(command, env, port):
    """Yields its folder, once it listens."""
    program = PROGRAMS / command[0]
    assert program.exists(), f"{command[0]} is not installed: run `make .services/ready`"
    with tempfile.TemporaryDirectory() as scratch, open(Path(scratch, "log"), "w") as log:
        env = {"PATH": os.environ["PATH"], "HOME": scratch, **env}
        process = subprocess.Popen(
            [program, *command[1:]], cwd=scratch, env=env, stdout=log, stderr=log
        )

        def listens():
            assert process.poll() is None, Path(log.name).read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        try:
            eventually(listens, 60)
            yield Path(scratch)
        finally:
            process.kill()
            process.wait()


@contextmanager
def _stopping(front):
    try:
        yield front
    finally:
        front.stop()


def _ask(port, method, target, body=None, headers=()):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, target, body, dict(headers))
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def _do(*request):
    status, _, body = _ask(*request)
    assert status < 300, (status, body)
