"""The web page in a real Chromium."""

import contextlib
import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)


@contextlib.contextmanager
def running_chromium():
    """Away from CI, a machine with none skips the tests that need it."""
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


class Tab:
    """Finds things by their roles and labels, as a user does, and notes all that the page requests and logs."""

    def __init__(self, context, url):
        self.page = page = context.new_page()
        self.requests, self.errors = [], []
        page.on("request", lambda request: self.requests.append(request))  # noqa: PLW0108 (it cannot wrap a builtin)
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type in ("error", "warning") and self.errors.append(line.text))
        self.draft, self.story = self.field("Message"), self.field("Story text")
        self.answers, self.notes = page.locator(".assistant .text"), page.locator(".assistant footer .hint")
        self.questions = page.locator(".user .text")
        self.state, self.notice = page.locator("#state"), page.get_by_role("region", name="Model status")
        self.problem = page.locator("[role=alert]:visible")
        self.response = page.goto(url)

    def field(self, label):
        return self.page.get_by_label(label, exact=True).locator("visible=true")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def mode(self, name):
        return self.page.get_by_role("radio", name=name)

    def set(self, values):
        for label, value in values.items():
            self.field(label).fill(str(value))

    def send(self, text):
        self.draft.fill(text)
        self.button("Send").click()

    def ask(self, text):
        self.send(text)
        return self.answer()

    def answer(self):
        self.wait()
        return self.answers.last.text_content()

    def wait(self):
        expect(self.button("Stop")).to_have_count(0)

    def sent(self):
        """The body of the latest request to generate."""
        return next(request for request in reversed(self.requests) if request.method == "POST").post_data_json

    def add_to_requests(self, fields):
        """For what the page has no control for. The server still writes the answer."""
        self.page.route(
            "**/completions", lambda route: route.continue_(post_data=route.request.post_data_json | fields)
        )

    def excuse(self, pattern):
        """The browser itself logs every request that fails."""
        self.errors[:] = [error for error in self.errors if not re.match(f"Failed to load resource.*{pattern}", error)]

    def overflows(self):
        """The visible controls and blocks that reach past the window's sides."""
        return self.page.evaluate(
            """[...document.querySelectorAll("header *, main :not(pre, pre *), aside *, .notice *")]
                .filter((node) => node.checkVisibility() && node.getBoundingClientRect().right > visualViewport.width)
                .map((node) => node.outerHTML.slice(0, 60))"""
        )
