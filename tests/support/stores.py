"""S3 and Google's storage on loopback, and a disk, each with a way in that does not use our code."""

import contextlib
import json
import logging
import os
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from tests.support.waiting import free_port

AWS_KEYS = {"aws_access_key_id": "an-access-key", "aws_secret_access_key": "a-very-secret-key"}
# With these, no library asks a cloud's metadata address who we are.
NO_METADATA = {"AWS_EC2_METADATA_DISABLED": "true", "NO_GCE_CHECK": "true", "GCE_METADATA_HOST": "127.0.0.1:1"}


class DiskStore:
    def __init__(self, folder):
        self.url, self.endpoint, self.env = f"file://{folder}", "", {}

    def names(self, url):
        folder = self._path(url)
        find = ["find", f"{folder}/", "-xtype", "f", "-printf", r"%P\0"]  # `rglob` recurses, and fails in a deep tree
        found = subprocess.run(find, capture_output=True, check=True).stdout if folder.is_dir() else b""
        return sorted(map(os.fsdecode, found.split(b"\0")[:-1]))

    def get(self, url):
        return self._path(url).read_bytes()

    def put(self, url, content):
        self._path(url).parent.mkdir(parents=True, exist_ok=True)
        self._path(url).write_bytes(content)

    def delete(self, url):
        self._path(url).unlink()

    def _path(self, url):
        return Path(url.removeprefix("file://"))


def _key(url):
    return url.split("/", 3)[3]


class S3Store:
    def __init__(self, endpoint, bucket="store"):
        import boto3

        self.url, self.endpoint = f"s3://{bucket}/sky", endpoint
        self.env = NO_METADATA | {name.upper(): value for name, value in AWS_KEYS.items()}
        self.connection = {
            "conn_type": "aws",
            "extra": {"endpoint_url": endpoint, "region_name": "us-east-1", **AWS_KEYS},
        }
        self._bucket = boto3.Session().resource("s3", **self.connection["extra"]).create_bucket(Bucket=bucket)

    def names(self, url):
        prefix = _key(url) + "/"
        return sorted(it.key.removeprefix(prefix) for it in self._bucket.objects.filter(Prefix=prefix))

    def get(self, url):
        return self._bucket.Object(_key(url)).get()["Body"].read()

    def put(self, url, content, encoding=None):
        self._bucket.Object(_key(url)).put(Body=content, **({"ContentEncoding": encoding} if encoding else {}))

    def delete(self, url):
        self._bucket.Object(_key(url)).delete()


class GcsStore:
    def __init__(self, endpoint, key):
        from google.auth.credentials import AnonymousCredentials
        from google.cloud import storage

        self.url, self.endpoint, self.key = "gs://store/sky", "", key
        self.env = NO_METADATA | {"STORAGE_EMULATOR_HOST": endpoint, "AIRFLOW_SKY_GCP_KEY": json.dumps(key)}
        client = storage.Client("tests", AnonymousCredentials(), client_options={"api_endpoint": endpoint})
        self._bucket = client.bucket("store")

    def names(self, url):
        prefix = _key(url) + "/"
        return sorted(it.name.removeprefix(prefix) for it in self._bucket.list_blobs(prefix=prefix))

    def get(self, url):
        return self._bucket.blob(_key(url)).download_as_bytes()

    def put(self, url, content, encoding=None):
        blob = self._bucket.blob(_key(url))
        blob.content_encoding = encoding
        blob.upload_from_string(content)

    def delete(self, url):
        self._bucket.delete_blob(_key(url))


@contextlib.contextmanager
def s3_server():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", port := free_port(), verbose=False)
    server.start()
    try:
        yield S3Store(f"http://127.0.0.1:{port}")
    finally:
        server.stop()


class _Tokens(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"access_token": "token", "expires_in": 3600}')

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def gcs_server():
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa
    from gcp_storage_emulator.server import create_server

    private = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    server = create_server("127.0.0.1", port := free_port(), in_memory=True, default_bucket="store")
    with HTTPServer(("127.0.0.1", 0), _Tokens) as tokens:
        threading.Thread(target=tokens.serve_forever, daemon=True).start()
        key = {"type": "service_account", "project_id": "tests", "client_email": "job@tests.example"}
        key |= {"private_key": private.decode(), "token_uri": f"http://127.0.0.1:{tokens.server_port}"}
        server.start()
        try:
            yield GcsStore(f"http://127.0.0.1:{port}", key)
        finally:
            server.stop()
            tokens.shutdown()
