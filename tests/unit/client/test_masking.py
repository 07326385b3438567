"""A secret stays hidden however it is quoted, and harmless text is not taken for one."""

import asyncio
import json
import shlex
import subprocess
from urllib.parse import quote, quote_plus

import pytest
import yaml
from airflow.sdk._shared.secrets_masker import _secrets_masker

from airflow_sky.airflow_api.credentials import _AWS_SHAPES
from airflow_sky.cli import main
from airflow_sky.client.lines import lines_of
from airflow_sky.client.masking import Masker
from airflow_sky.compat import mask_secret, redact
from airflow_sky.jobs.logs.printer import mask_and_cut

SECRETS = [
    "pa55'w0rd-long",
    'pa55"w0rd $`long`!',
    "pa55\\\\w0rd/+=&<long>",
    "pa55\tw0rd\x1b-lóng😀",
    "pa55\nw0rd\nlong",
]


def bash(command, locale="C"):
    def run(secret):
        env = {"KEY": secret, "LC_ALL": locale}
        done = subprocess.run(["/bin/bash", "-c", f"exec 2>&1; {command}"], env=env, capture_output=True, text=True)
        return done.stdout

    return run


FORMS = {
    "set -x": bash('set -x; : "$KEY"; COPY=$KEY'),
    "set -x in UTF-8": bash('set -x; : "Bearer $KEY"', "C.UTF-8"),
    "printf %q": bash('printf %q "$KEY"'),
    "declare": bash("declare -p KEY"),
    "shlex": shlex.quote,
    "JSON": json.dumps,
    "JSON in JSON": lambda secret: json.dumps(json.dumps(secret)),
    "JSON from PHP and Go": lambda secret: json.dumps(secret).replace("/", "\\/").replace("<", "\\u003c"),
    "repr": repr,
    "bytes": lambda secret: repr(secret.encode()),
    "URL": lambda secret: f"postgresql://user:{quote(secret, safe='')}@host",
    "form data": quote_plus,
    "YAML": lambda secret: yaml.dump({"key": secret}),
    "YAML in single quotes": lambda secret: yaml.dump({"key": secret}, default_style="'"),
    "YAML block": lambda secret: yaml.dump({"key": secret}, default_style="|"),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("secret", SECRETS)
def test_no_form_of_a_secret_shows(secret, form):
    text, mask = FORMS[form](secret), Masker([secret])
    assert "w0rd" in text
    shown = "\n".join(mask(f"(job, pid=1) {line}") for line in text.split("\n"))
    assert ("pa55" in shown, "w0rd" in shown, "***" in shown) == (False, False, True), shown


OVERLAPS = [
    (["abcdefgh", "efghijkl"], "abcdefghijkl"),
    (["abcdefgh", "ghijklmnopqr", "qrstuvwx"], "abcdefghijklmnopqrstuvwx"),
    (["abcdefgh", "abcdefgh-and-more"], "abcdefgh-and-more"),
    (["xyz1xyz1xy"], "xyz1xyz1xyz1xy"),
]


@pytest.mark.parametrize(
    ("secrets", "text"),
    [
        *OVERLAPS,
        (["ab/cd/ef", "cd/ef/gh"], "ab%2Fcd%2Fef%2Fgh"),
        (["first\nabcdefgh", "efghijkl"], "abcdefghijkl"),
        (["key=ASIAABCD", *_AWS_SHAPES], "key=ASIAABCDEFGHIJKLMNOP"),
    ],
)
def test_secrets_that_overlap_are_masked_whole_wherever_a_chunk_or_a_cut_falls(secrets, text):
    async def read(*chunks):
        async def stream():
            for chunk in chunks:
                yield chunk

        return [mask(it) async for it in lines_of(stream())]

    mask, line = Masker(secrets), f"< {text} >"
    for at in range(len(line)):
        assert asyncio.run(read(line[:at], line[at:], "\n")) == ["< *** >"]
        for before in (100 - at, 16_100 - at):  # where the line is cut, and where it stops being read
            assert {*mask_and_cut("." * before + line + "." * 20_000, 100, mask).partition(" [line")[0]} <= {*".< *>"}


@pytest.mark.parametrize(("secrets", "text"), OVERLAPS)
def test_so_are_those_that_only_airflow_knows(secrets, text, request):
    request.addfinalizer(_secrets_masker().reset_masker)
    for secret in secrets:
        mask_secret(secret)
    assert redact({"stages": [f"< {text} >"]}) == {"stages": ["< *** >"]}


def test_a_short_line_of_a_secret_is_not_hidden_in_other_text():
    assert Masker(["{\nthe-first-line\nab\n}"])("(job, pid=1) {ab} about a lab") == "(job, pid=1) {ab} about a lab"


@pytest.mark.parametrize("before", [0, 90, 16_095, 50_000])
def test_a_cut_leaves_no_half_of_a_secret(before):
    secret = "s3cret-" * 100
    assert "s3" not in mask_and_cut(
        secret * (before // 700) + "x" * (before % 700) + secret * 40, 100, Masker([secret])
    )


@pytest.mark.parametrize(
    ("secret", "text", "holds"),
    [
        ("test", "s3://data/test/latest", False),
        ("test", "the test passed", False),
        ("test", "test", True),
        ("test", "postgresql://user:test@host", True),
        ("1234", "step-1234", False),
        ("swordfishes", "host=db password=swordfishes", True),
        ("73920155", "--pin 73920155", True),
        ("73920155", "0.1739201552", False),
        ("postgres", "postgres://db/main", False),
        ("hunter2", "hunter20", False),
        ("hunter2", "the key is hunter2.", True),
        ("a-long-enough-token", "xa-long-enough-tokenx", True),
        ("unused", "s3://ml-models/Llama3/checkpoints/step1000/final", False),
        ("unused", "IQoJb3JpZ2luX2VjE" + "a/B+9" * 60, True),
        ("unused", "a/B+9" * 60, False),
        ("unused", "https://bucket/?X-Amz-Credential=ASIAABCDEFGHIJKLMNOP", True),
    ],
)
def test_only_a_sure_secret_is_held_against_a_result(secret, text, holds):
    assert Masker([secret, *_AWS_SHAPES]).is_in(text) == holds


def test_render_masks_before_yaml_folds_and_quotes(tmp_path, capfd):
    secret = "it's: a\u2028long secret"
    (tmp_path / "t.yaml").write_text(json.dumps({"secrets": {"KEY": secret}, "envs": {"COPY": f"# {secret}"}}))
    assert main(["render", str(tmp_path / "t.yaml")]) == 0
    assert list(yaml.safe_load_all(capfd.readouterr().out))[1]["envs"] == {"COPY": "# ***"}
