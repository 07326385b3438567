"""Headless Chromium, which can reach nothing but loopback."""

import os
import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright

_QUIET = [
    *("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"),
    *("--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost"),
]


@contextmanager
def chromium():
    program = os.environ.get("AIRFLOW_SKY_TEST_CHROMIUM") or shutil.which("chromium")
    assert program, "Chromium is not installed: run `make programs-full`, or set AIRFLOW_SKY_TEST_CHROMIUM"
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=program, args=_QUIET) as browser:
        yield browser


def log_in(browser, url, user, password, **options):
    """A page that has been through Airflow's own login form."""
    page = browser.new_context(**{"viewport": {"width": 1440, "height": 900}, **options}).new_page()
    page.set_default_timeout(60_000)
    page.goto(url)
    page.locator("input[name=username]").fill(user)
    page.locator("input[name=password]").fill(password)
    page.locator("[type=submit]").click()
    page.get_by_role("link", name="Dags").first.wait_for()
    return page
