"""The save has the library, the identity and the connection's settings that were tried before ``run``."""

import subprocess
import sys
import sysconfig

import pytest

from tests.support.stores import AWS_KEYS

OUTPUT = {"outputs": {"model": "~/model"}}
OURS = sysconfig.get_path("purelib")
KEY_FILE = "[default]\n" + "".join(f"{name} = {value}\n" for name, value in AWS_KEYS.items())
NO_KEYS = {name.upper(): "" for name in AWS_KEYS}


@pytest.fixture
def packages(node, tmp_path):
    """The site-packages of an image that sees our own packages below its own, and that can install nothing."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "image"], check=True)
    node.python, folder = tmp_path / "image/bin/python", next(tmp_path.glob("image/lib/*/site-packages"))
    (folder / "below.pth").write_text(OURS)
    (folder / "pip.py").write_text("raise SystemExit('no index')")
    return folder


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_the_save_outlasts_whatever_run_does_to_the_images_packages(node, packages):
    broken = "boto3 urllib3 OpenSSL awscrt brotli simplejson"  # the last four are imported only if they are there
    run = f"rm {packages}/below.pth; for it in {broken}; do echo 'raise SystemError' > {packages}/$it.py; done"
    assert "installing" not in node.run(f"{run}; head -c 9000000 /dev/zero > ~/model", **OUTPUT)
    assert len(node.store.get(node.url("model"))) == 9_000_000


@pytest.mark.parametrize("kind", ["s3"])
def test_an_image_whose_library_is_broken_gets_another_before_run(node, packages, tmp_path):
    (packages / "botocore.py").write_text("raise AttributeError('out of step')")
    said = node.run("echo ran", **OUTPUT, code=240)
    assert [it in said for it in ("AttributeError: out of step", "not be installed", "\nran")] == [True, True, False]

    names = f"{OURS}/{{boto3,botocore,s3transfer,jmespath,dateutil,urllib3,six.py}}"
    (uv := node.python.with_name("uv")).write_text(f'#!/bin/bash\nmkdir -p "$8" && ln -s {names} "$8"')
    uv.chmod(0o755)
    assert node.run(f"rm {uv}; echo 1 > ~/model", **OUTPUT).count("installing boto3") == 1
    assert node.store.get(node.url("model")) == b"1\n"


@pytest.mark.parametrize("kind", ["s3"])
def test_the_save_outlasts_a_run_that_empties_the_caches_and_signs_in_anew(node):
    home = node.home_with({".aws/credentials": KEY_FILE})
    node.run("rm -r ~/.cache; echo '[other]' > ~/.aws/credentials; echo 1 > ~/model", home=home, env=NO_KEYS, **OUTPUT)
    assert node.store.get(node.url("model")) == b"1\n"


@pytest.mark.parametrize("kind", ["s3"])
def test_a_node_whose_own_keys_expire_does_not_start_the_program(node):
    home = node.home_with({".aws/credentials": f"{KEY_FILE}aws_session_token = made-up"})
    said = node.run("touch ~/ran", home=home, env=NO_KEYS, code=240, **OUTPUT)
    assert ("AWS keys (shared-credentials-file) expire" in said, (home / "ran").exists()) == (True, False)
