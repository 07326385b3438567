"""Which image a tag stands for."""

import hashlib

import pytest

from airflow_sky.client.registry import image_digest, manifest_url
from airflow_sky.errors import SkyError
from tests.support.registry import registry


def login(server, password="hunter2"):
    return {
        f"SKYPILOT_DOCKER_{key}": it for key, it in (("SERVER", server), ("USERNAME", "me"), ("PASSWORD", password))
    }


@pytest.mark.parametrize(
    ("image", "variables", "url", "logs_in"),
    [
        ("ubuntu", {}, "https://registry-1.docker.io/v2/library/ubuntu/manifests/latest", False),
        ("ubuntu:22.04", {}, "https://registry-1.docker.io/v2/library/ubuntu/manifests/22.04", False),
        ("vllm/vllm:v1", login("docker.io"), "https://registry-1.docker.io/v2/vllm/vllm/manifests/v1", True),
        ("team/a:b", login("r.example.com"), "https://r.example.com/v2/team/a/manifests/b", True),
        ("r.example.com:5000/a", login("r.example.com"), "https://r.example.com:5000/v2/a/manifests/latest", False),
        ("localhost/a:b", {}, "http://localhost/v2/a/manifests/b", False),
    ],
)
def test_where_an_image_is_and_who_gets_the_login(image, variables, url, logs_in):
    assert manifest_url(image, variables) == (url, ("me", "hunter2") if logs_in else None)


def test_a_private_registry_needs_the_tasks_login(tmp_path):
    (tmp_path / "train").mkdir()
    (tmp_path / "train/v1").write_bytes(b"layers")
    (tmp_path / "busy").touch()
    with registry(tmp_path, "me:hunter2") as host:
        assert image_digest("train:v1", login(host)) == f"sha256:{hashlib.sha256(b'layers').hexdigest()}"
        with pytest.raises(SkyError, match="HTTP 404"):
            image_digest("train:v2", login(host))
        with pytest.raises(SkyError, match="could not be asked") as raised:
            image_digest("train:v1", login(host, "wrong-password"))
        assert "password" not in str(raised.value)
