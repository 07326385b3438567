"""HTTPS on loopback under a private CA: a real nginx in front of SkyPilot, and a git server."""

import base64
import os
import shutil
import socket
import ssl
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

from tests.support.proxy import Proxy
from tests.support.waiting import free_port, wait_for

_NGINX = """
daemon off; master_process off; pid nginx.pid; error_log error.log;
events {{}}
http {{
  access_log access.log;
  client_body_temp_path tmp; proxy_temp_path tmp; fastcgi_temp_path tmp; uwsgi_temp_path tmp; scgi_temp_path tmp;
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {certificates}/host.pem; ssl_certificate_key {certificates}/host.key;
    location /team/sky/ {{ proxy_pass {upstream}/; proxy_buffering off; proxy_http_version 1.1; }}
  }}
}}
"""


def make_certificates(folder):
    def openssl(name, *options):
        command = ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes"]
        command += ["-days", "2", "-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem", *options]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)

    openssl("ca", "-addext", "keyUsage=keyCertSign")
    extensions = ("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
    openssl("host", "-CA", "ca.pem", "-CAkey", "ca.key", *extensions)
    return folder


@contextmanager
def nginx(folder, certificates, upstream):
    """Yields its port. It keeps its default limit of 1 MB for a request."""
    port = free_port()
    (folder / "nginx.conf").write_text(_NGINX.format(port=port, certificates=certificates, upstream=upstream))
    program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    process = subprocess.Popen([program, "-p", folder, "-c", "nginx.conf", "-e", "error.log"])

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_for(listens, "nginx", 20, 0.05)
        yield port
    finally:
        process.kill()
        process.wait()


@contextmanager
def git_server(root, certificates, token):
    """Serves the repositories in `root`, and yields its URL. Those whose name starts with "private" need the token."""

    def serve(exchange):
        wanted = "Basic " + base64.b64encode(f"{token}:".encode()).decode()
        if exchange.route.startswith("/private") and exchange.headers.get("Authorization") != wanted:
            return exchange.reply(401, headers={"WWW-Authenticate": 'Basic realm="git"'})
        env = {
            **{"PATH": os.environ["PATH"], "GIT_PROJECT_ROOT": root, "GIT_HTTP_EXPORT_ALL": "1"},
            **{"REQUEST_METHOD": exchange.command, "PATH_INFO": exchange.route},
            **{"QUERY_STRING": urlsplit(exchange.path).query, "CONTENT_TYPE": exchange.headers.get("Content-Type", "")},
        }
        head, _, body = subprocess.check_output(["git", "http-backend"], input=exchange.body, env=env).partition(
            b"\r\n\r\n"
        )
        return exchange.reply(200, body, dict(line.split(": ", 1) for line in head.decode().split("\r\n")))

    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificates / "host.pem", certificates / "host.key")
    server = Proxy(tls=tls)
    server.on(None, serve)
    try:
        yield server.url
    finally:
        server.close()
