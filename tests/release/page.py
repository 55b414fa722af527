"""What the web page keeps in a browser. Like surface.py, this also runs with a release's own Python."""

import json

from playwright.sync_api import expect

from tests.clients.browser import Tab, running_chromium
from tests.support.server import Server

KEY = "not-a-secret"


def serving(scratch, models):
    """A server that needs a key and offers a choice of models, so that the page has all there is to remember."""
    choice = ("--allow-inline-model-loading", "--models", models / "other")
    return Server(scratch, models / "tiny", *choice, "--api-keys", KEY, "--cpu-threads", 1, key=KEY)


def store(models, scratch, output):
    """Uses every control whose value is kept, and records the storage and what the page shows after a reload."""
    with serving(scratch, models) as server, running_chromium() as browser:
        server.settled()
        tab = Tab(browser.new_context(), server.url)
        tab.page.locator("#first-key").fill(KEY)
        tab.page.keyboard.press("Enter")
        expect(tab.state).to_have_text("Ready")
        tab.field("Remember it on this device").check()
        tab.field("Model").select_option("other")
        for number, field in enumerate(tab.page.locator("#generation input[type=number]").all(), 1):
            field.evaluate("(node, value) => node.value = value", "1" if number % 2 else "0")
        tab.page.locator("#stop").evaluate("node => node.value = 'THE END'")
        tab.page.locator("#system").fill("Be brief.")
        tab.set({"Max tokens": 6, "Top P": 0.9, "Repetition penalty": 1.1, "Temperature": 0, "Min P": 0.1})
        tab.page.route("**/completions", lambda route: route.continue_(post_data=_plain(route.request.post_data_json)))
        tab.ask("Héllo")
        tab.draft.fill("Not sent yet")
        tab.mode("Story").check()
        tab.story.fill("Once upon a time")
        tab.page.locator("#toggle-settings").click()
        tab.page.reload()
        storage = tab.page.evaluate("({localStorage: {...localStorage}, sessionStorage: {...sessionStorage}})")
        record = {"storage": storage, "shown": shown(tab)}
    (output / "page.json").write_text(json.dumps(record, indent=1, sort_keys=True) + "\n")


def shown(tab):
    expect(tab.state).to_have_text("Ready")
    controls = tab.page.locator("#generation [type=number], #system, #stop, #model, #key, #draft, #story-text")
    return {
        "values": controls.evaluate_all("nodes => Object.fromEntries(nodes.map((node) => [node.id, node.value]))"),
        "questions": tab.questions.all_text_contents(),
        "answers": tab.answers.all_text_contents(),
        "notes": tab.notes.all_text_contents(),
        "is in story mode": tab.mode("Story").is_checked(),
        "shows the settings": tab.page.locator("#settings").is_visible(),
        "remembers the key": tab.page.locator("#remember").is_checked(),
    }


def _plain(body):
    """Leaves out the samplers, whose values are only there to be remembered."""
    kept = ("model", "messages", "stream", "stream_options", "max_tokens")
    return {name: value for name, value in body.items() if name in kept}
