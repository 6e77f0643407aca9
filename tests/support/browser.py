"""A real browser, and text that would take over a page that obeyed it."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

HOSTILE = '</script><img src=x onerror="window.hacked=1">\x1b[31m[bold]<!--'
DESKTOP = {"viewport": {"width": 1280, "height": 720}}
PHONE = {"viewport": {"width": 320, "height": 640}, "is_mobile": True, "has_touch": True}


@contextmanager
def chromium():
    found = map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])
    program = next(filter(None, found), None)
    if program is None:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)
