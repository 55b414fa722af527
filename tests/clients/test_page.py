"""The page at /, in Chromium against real servers. A console error or a request to another origin fails any test."""

import re

import pytest
from playwright.sync_api import expect

from tests.clients.browser import Tab, running_chromium
from tests.support.adapters import write_lora
from tests.support.embedders import MINI
from tests.support.hub import FaultyHub
from tests.support.models import SMOL, real, saying, write_tiny
from tests.support.server import Server, manifest, wait_for

pytestmark = pytest.mark.xdist_group("page")

FRANCE = "What is the capital of France?"
KEY = "sésame"
PHONE = {"viewport": {"width": 375, "height": 667}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    with running_chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    opened = []

    def visit(server, path="/", context=None, **options):
        context = context or browser.new_context(**options)
        opened.append((Tab(context, server.url + path), server.url))
        return opened[-1][0]

    yield visit
    for tab, _ in opened:
        tab.page.context.close()
    for tab, origin in opened:
        assert tab.errors == []
        assert [request.url for request in tab.requests if not request.url.startswith(f"{origin}/")] == []


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    (folder / "smol").symlink_to(real(SMOL))
    (folder / "mini").symlink_to(real(MINI))
    write_tiny(folder / "roomy", max_position_embeddings=100_000)
    (write_tiny(folder / "plain") / "chat_template.jinja").unlink()
    write_lora(folder / "lora", folder / "smol", size=0.1)
    return folder


@pytest.fixture(scope="module")
def hub(other_tiny):
    with FaultyHub(other_tiny) as hub:
        yield hub


@pytest.fixture(scope="module")
def edited(browser, models, hub):
    """A server that follows a manifest, and a function that saves one."""
    path = models / "chat.yaml"
    path.write_text(manifest(models / "roomy"))
    environment = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(models / "cache"), "HF_HUB_OFFLINE": "0"}
    with Server(models, "-f", path, "--cpu-threads", 1, "--kv-cache-memory-bytes", "200Mi", env=environment) as server:
        server.settled()

        def save(name, **spec):
            return server.edit(path, manifest(name if "/" in name else models / name, **spec))

        server.save, server.serve = save, lambda name, **spec: server.settled(save(name, **spec))
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="class")
def smol(edited, models):
    edited.serve("smol", adapters=[{"name": "noisy", "source": str(models / "lora")}], model={"maxModelLen": 2048})
    return edited


@pytest.fixture(scope="class")
def small(edited):
    edited.serve("roomy", model={"maxModelLen": 400}, server={"samplingDefaults": {"topK": 5, "maxNewTokens": 150}})
    return edited


@pytest.fixture(scope="class")
def guarded(browser, models, other_tiny):
    keys = ("--api-keys", KEY, "--admin-key", "root")
    choice = ("--allow-inline-model-loading", "--models", models / "roomy", other_tiny)
    with Server(models, *keys, *choice, "--root-path", "/llm", "--cpu-threads", 1, key="root") as server:
        yield server


def ready(tab):
    expect(tab.state).to_have_text("Ready")
    return tab


def greedy(tab, tokens=8):
    ready(tab).set({"Temperature": 0, "Max tokens": tokens})
    return tab


def latest_line(server):
    return re.findall(r"Request .*completions.*", server.log)[-1]


class TestWithARealModel:
    def test_a_chat_is_answered_timed_and_kept(self, smol, visit):
        tab = greedy(visit(smol), 20)
        tab.set({"System prompt, for chats": "Answer briefly."})
        first = tab.ask(FRANCE)
        assert "Paris" in first
        note = re.fullmatch(r"smol · (\d+) tokens · ([\d.]+) tokens/s · first in [\d.]+ s", tab.notes.text_content())
        wait_for(lambda: f"completion_tokens={note[1]} finish_reason=stop" in smol.log)
        assert float(note[2]) > 0

        tab.page.reload()
        assert "Rome" in ready(tab).ask("What is the capital of Italy?")
        said = [message["content"] for message in tab.sent()["messages"]]
        assert said == ["Answer briefly.", FRANCE, first, "What is the capital of Italy?"]

        tab.button("New chat").click()
        expect(tab.answers).to_have_count(0)
        tab.button("Bring back the last chat").click()
        expect(tab.answers).to_have_count(2)

    def test_an_answer_streams_and_stop_ends_it_on_the_server(self, smol, visit):
        tab = greedy(visit(smol), 1900)
        tab.add_to_requests({"ignore_eos": True})
        tab.send("Count from 1 to 1000.")
        expect(tab.notes).to_contain_text("tokens/s")
        early = tab.answers.text_content()
        expect(tab.answers).not_to_have_text(early)
        assert smol.metric("vllm:num_requests_running") == 1

        tab.button("Stop").click()
        expect(tab.notes).to_contain_text("stopped")
        assert tab.answer().startswith(early)
        wait_for(lambda: smol.metric("vllm:num_requests_running") == 0 and "finish_reason=abort" in smol.log)
        assert int(re.search(r"completion_tokens=(\d+) finish_reason=abort", smol.log)[1]) < 1900

    def test_continue_regenerate_and_edit(self, smol, visit):
        tab = greedy(visit(smol), 3)
        start = tab.ask(FRANCE)
        expect(tab.notes).to_contain_text("reached the limit")
        tab.set({"Max tokens": 20})
        tab.button("Continue").click()
        whole = tab.answer()
        assert (whole.startswith(start), whole.count(start), "Paris" in whole) == (True, 1, True)
        expect(tab.button("Continue")).to_be_hidden()

        tab.set({"Temperature": 50, "Max tokens": 4})
        tab.button("Regenerate").click()
        assert not whole.startswith(tab.answer())
        assert tab.sent()["messages"] == [{"role": "user", "content": FRANCE}]

        greedy(tab).button("Edit last").click()
        expect(tab.draft).to_have_value(FRANCE)
        assert "Rome" in tab.ask("What is the capital of Italy?")
        expect(tab.questions).to_have_text(["What is the capital of Italy?"])

    def test_every_sampler_reaches_the_server(self, smol, visit):
        tab = ready(visit(smol))
        tab.page.get_by_text("More samplers").click()
        given = {
            **{"Max tokens": ("max_tokens", 8), "Temperature": ("temperature", 3), "Top P": ("top_p", 0.98)},
            **{"Top K": ("top_k", 90), "Min P": ("min_p", 0.01), "Repetition penalty": ("repetition_penalty", 1.1)},
            **{"Presence penalty": ("presence_penalty", 0.2), "Frequency penalty": ("frequency_penalty", -0.1)},
            **{"Typical P": ("typical_p", 0.95), "DRY multiplier": ("dry_multiplier", 0.8), "Seed": ("seed", 7)},
            "XTC probability": ("xtc_probability", 0.3),
        }
        tab.set(
            {label: value for label, (_, value) in given.items()} | {"Stop strings, one to a line": "\\nUser:\nEND"}
        )
        shown, fields = tab.ask(FRANCE), dict(given.values()) | {"stop": ["\nUser:", "END"]}
        assert fields.items() <= tab.sent().items()
        body = fields | {"messages": [{"role": "user", "content": FRANCE}]}
        assert (
            shown
            == smol.http.post("/v1/chat/completions", json=body).json()["choices"][0]["message"]["content"].strip()
        )

    def test_an_adapter_can_be_chosen(self, smol, visit):
        tab = greedy(visit(smol))
        expect(tab.field("Model").locator("option")).to_have_text(["smol", "noisy"])
        plain = tab.ask(FRANCE)
        tab.field("Model").select_option("noisy")
        tab.button("Regenerate").click()
        assert tab.answer() != plain
        expect(tab.notes).to_contain_text("smol + noisy")
        wait_for(lambda: "adapter=noisy" in latest_line(smol))

    def test_a_story_is_continued_regenerated_and_undone(self, smol, visit):
        tab = greedy(visit(smol), 6)
        tab.mode("Story").check()
        tab.story.fill("1, 2, 3,")
        for text in ("1, 2, 3, 4, 5,", "1, 2, 3, 4, 5, 6, 7,"):
            tab.button("Continue").click()
            expect(tab.story).to_have_value(text)
        expect(tab.page.locator("#story-speed")).to_contain_text(re.compile(r"6 tokens.*reached the limit"))

        tab.set({"Max tokens": 3})
        for button, text in (("Regenerate", ", 4, 5, 6,"), ("Undo", ", 4, 5,"), ("Clear", None), ("Undo", ", 4, 5,")):
            tab.button(button).click()
            expect(tab.story).to_have_value(f"1, 2, 3{text}" if text else "")
        tab.page.reload()
        expect(tab.story).to_have_value("1, 2, 3, 4, 5,")

    def test_the_keyboard_is_enough(self, smol, visit):
        tab = ready(visit(smol))
        keyboard = tab.page.keyboard

        def reach(target, key="Tab"):
            for _ in range(30):
                if target.evaluate("node => node === document.activeElement"):
                    return
                keyboard.press(key)
            pytest.fail(f"{key} does not reach {target}")

        expect(tab.draft).to_be_focused()
        reach(tab.field("Temperature"))
        keyboard.type("0")
        reach(tab.draft, "Shift+Tab")
        tab.add_to_requests({"ignore_eos": True})
        for key in ("H", "Shift+Enter", "i", "Enter"):
            keyboard.press(key)
        for _ in range(2):
            expect(tab.notes).to_contain_text("tokens/s")
            keyboard.press("Escape")
            expect(tab.notes).to_contain_text("stopped")
            assert tab.sent().items() >= {"temperature": 0, "messages": [{"role": "user", "content": "H\ni"}]}.items()
            reach(tab.button("Regenerate"))
            keyboard.press("Enter")
            expect(tab.draft).to_be_focused()
        keyboard.press("Escape")
        tab.wait()

        reach(tab.mode("Chat"), "Shift+Tab")
        keyboard.press("ArrowRight")
        reach(tab.story)
        keyboard.type("1, 2, 3,")
        keyboard.press("Control+Enter")
        expect(tab.story).to_have_value(re.compile("^1, 2, 3, 4"))
        keyboard.press("Escape")
        expect(tab.story).to_be_editable()


class TestWithASmallModel:
    def test_html_is_shown_as_text(self, small, visit):
        tab = ready(visit(small))
        markup = '<img src=x onerror="ran=1"><script>ran=1</script><a href="/x">&amp;</a>'
        tab.add_to_requests(saying(f"<think><b>hm</b></think>{markup} **<i>** `<u>`\n```html\n<hr>\n```\n2**3**4"))
        tab.set({"Max tokens": 200})
        assert tab.ask(markup) == f"{markup} <i> <u><hr>2**3**4"
        assert tab.questions.text_content() == markup
        assert tab.page.locator(".assistant details div").text_content() == "<b>hm</b>"
        tags = tab.page.locator("#messages .text *").evaluate_all("nodes => nodes.map((node) => node.localName)")
        assert (tags, tab.page.evaluate("window.ran")) == (["strong", "code", "pre"], None)

    def test_the_browser_would_refuse_html_from_a_string(self, small, visit):
        tab = ready(visit(small))
        with pytest.raises(Exception, match="TrustedHTML"):
            tab.page.evaluate("document.body.innerHTML = '<p>'")
        tab.errors.clear()

    def test_the_defaults_shown_are_those_that_hold(self, small, visit):
        tab = ready(visit(small))
        for label, shown in (("Top K", "5"), ("Max tokens", "150"), ("Temperature", "0.7")):
            expect(tab.field(label)).to_have_attribute("placeholder", shown)
        tab.ask("a")
        assert (tab.sent()["temperature"], tab.sent().keys() & {"top_k", "max_tokens"}) == (0.7, set())

        tab.page.locator(".sampler", has_text="Top P").locator("[type=range]").fill("0.5")
        tab.ask("b")
        assert tab.sent()["top_p"] == 0.5
        tab.button("Reset").click()
        expect(tab.field("Top P")).to_have_value("")

    def test_a_refused_request_says_why_and_loses_nothing(self, small, visit):
        tab = greedy(visit(small))
        before = tab.ask("one")
        tab.set({"Top K": 1.5})
        tab.button("Regenerate").click()
        expect(tab.problem).to_have_text("Top K, in the settings, must be a whole number.")
        assert tab.answer() == before

        tab.set({"Top K": "", "Top P": 7})
        tab.send("two")
        expect(tab.problem).to_contain_text("top_p")
        expect(tab.questions).to_have_text(["one", "two"])
        tab.set({"Top P": ""})
        tab.button("Try again").click()
        tab.wait()
        assert (tab.answers.count(), tab.problem.count()) == (2, 0)
        tab.excuse("400")

    def test_what_outgrows_the_context_loses_its_start(self, small, visit):
        tab = greedy(visit(small), 2)
        tab.set({"System prompt, for chats": "Be kind."})
        for letter in "abc":
            tab.ask(letter * 130)
        expect(tab.notes.last).to_contain_text("the first 2 messages did not fit")
        assert [message["content"][0] for message in tab.sent()["messages"] if message["role"] != "assistant"] == [
            *"Bbc"
        ]
        tab.send("d" * 500)
        expect(tab.problem).to_contain_text("context length is 400 tokens")
        tab.excuse("400")

        tab.mode("Story").check()
        tab.story.fill("e" * 500)
        tab.button("Continue").click()
        expect(tab.story).to_have_value(re.compile("^e{500}.", re.DOTALL))

    def test_a_phone(self, small, visit):
        tab = ready(visit(small, **PHONE))
        tab.add_to_requests(saying(f"{'w' * 70}\n```\n{'x' * 70}"))
        for _ in range(3):
            tab.draft.fill("Two")
            tab.draft.press("Enter")
            tab.button("Send").tap()
            tab.wait()
        expect(tab.notes.last).to_be_in_viewport(ratio=1)
        expect(tab.button("Send")).to_be_in_viewport(ratio=1)
        assert (tab.questions.count(), tab.overflows()) == (3, [])

        tab.page.set_viewport_size({"width": 320, "height": 400})
        expect(tab.notes.last).to_be_in_viewport()
        tab.button("Settings").tap()
        expect(tab.draft).to_be_hidden()
        assert (tab.field("Temperature").count(), tab.overflows()) == (1, [])
        tab.mode("Story").tap()
        assert (tab.story.count(), tab.overflows()) == (1, [])

    @pytest.mark.parametrize("scheme", ["light", "dark"])
    def test_both_schemes_can_be_read(self, small, visit, scheme):
        page = ready(visit(small, color_scheme=scheme)).page

        def luminance(name):
            digits = page.evaluate(f"getComputedStyle(document.body).getPropertyValue('--{name}')")[1:]
            parts = [byte / 255 for byte in bytes.fromhex(digits if len(digits) == 6 else digits * 2)]
            linear = [((part + 0.055) / 1.055) ** 2.4 if part > 0.04045 else part / 12.92 for part in parts]
            return sum(part * share for part, share in zip(linear, (0.2126, 0.7152, 0.0722), strict=True))

        assert (luminance("page") < 0.1) == (scheme == "dark")
        pairs = [
            (text, ground) for text in ("text", "faint", "accent") for ground in ("page", "panel", "field", "warm")
        ]
        for pair in [*pairs, ("on-accent", "accent"), ("good", "good-ground"), ("bad", "bad-ground")]:
            darker, lighter = sorted(map(luminance, pair))
            assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair


def test_a_switch_is_shown_as_it_goes_and_a_message_waits_for_it(edited, hub, visit):
    edited.serve("roomy")
    tab = greedy(visit(edited))
    step = tab.notice.locator("[aria-current]")
    hub.flowing.clear()
    edited.save("org/tiny")
    expect(tab.state).to_have_text("Switching")
    edited.serve("roomy")
    expect(tab.notice).to_contain_text("The switch to tiny was given up")

    edited.save("org/tiny", rollout={"strategy": "Replace"})
    expect(tab.notice).to_contain_text(re.compile("Switching to tiny.*roomy answers meanwhile", re.DOTALL))
    expect(step).to_have_text("Prepare")
    expect(tab.notice.get_by_role("progressbar")).to_be_visible()
    tab.ask("one")

    # The switch cannot go on while this runs.
    endless = {"prompt": "a", "max_tokens": 90_000, "ignore_eos": True, "stream": True}
    with edited.http.stream("POST", "/v1/completions", json=endless):
        hub.flowing.set()
        expect(tab.notice).to_contain_text("The old model is finishing its answers. Requests wait")
        expect(step).to_have_text("Load")
        tab.send("two")
        expect(tab.notes.last).to_have_text("Waiting for the switch to finish")
    expect(tab.notice).to_contain_text("Now serving tiny")
    expect(tab.notes).to_have_text([re.compile("^roomy · "), re.compile("^tiny · ")])
    expect(tab.field("Model")).to_have_value("org/tiny")


def test_a_failed_switch_is_explained_and_the_old_model_answers(edited, models, visit):
    edited.serve("roomy")
    tab = greedy(visit(edited))
    edited.save("plain", rollout={"strategy": "Replace", "checks": [{"prompt": "a", "expect": "<b>Paris</b>"}]})
    expect(tab.notice).to_contain_text(re.compile("not switch to plain.*<b>Paris</b>.*roomy still answers", re.DOTALL))
    tab.ask("one")
    expect(tab.notes).to_contain_text("roomy · ")
    tab.button("Dismiss").click()
    expect(tab.notice).to_be_hidden()

    (models / "chat.yaml").write_text("kind: [\n")
    expect(tab.notice).to_contain_text(re.compile("settings cannot be used.*chat.yaml", re.DOTALL))


def test_the_view_suits_the_model(edited, visit):
    tab = visit(edited)
    edited.serve("plain")
    expect(tab.page.get_by_text("This model has no chat template")).to_be_visible()
    expect(tab.mode("Chat")).to_be_disabled()
    tab.story.fill("Once")
    tab.button("Continue").click()
    expect(tab.story).to_have_value(re.compile("^Once.", re.DOTALL))

    edited.serve("mini")
    tab.set({"A text": "Stocks dropped.", "Others, one to a line": "A cat naps.\n\nShares fell."})
    tab.button("Compare").click()
    expect(tab.field("Closest first").locator("span")).to_have_text(["Shares fell.", "A cat naps."])
    assert (tab.story.count(), tab.field("Temperature").count()) == (0, 0)

    edited.serve("roomy")
    expect(tab.draft).to_be_visible()


def test_a_manifest_can_replace_the_page_or_turn_it_off(edited, models):
    own = models / "own.html"
    edited.serve("roomy", server={"uiFile": str(own)})
    missing = edited.http.get("/")
    assert (missing.status_code, "own.html, which --ui-file" in missing.json()["error"]["message"]) == (500, True)
    own.write_text("Mine")
    assert edited.http.get("/").text == "Mine"

    edited.serve("roomy", server={"uiFile": str(own), "noUi": True})
    assert [edited.http.get(path).status_code for path in ("/", "/page/main.js", "/page/facts")] == [404] * 3
    assert edited.complete().is_success


def test_the_owners_page_may_run_inline_scripts(tmp_path, visit):
    script = "fetch('version').then((answer) => answer.json()).then((body) => document.title = Object.keys(body))"
    (tmp_path / "lite.html").write_text(f"<link rel=icon href=data:,><p>Él</p><script>{script}</script>")
    with Server(tmp_path, "--ui-file", tmp_path / "lite.html", "--api-keys", "secret") as server:
        page = visit(server).page
        expect(page).to_have_title("version")
        expect(page.locator("p")).to_have_text("Él")


class TestBehindAProxyWithKeys:
    def unlock(self, tab, key=KEY):
        expect(tab.state).to_have_text("Locked")
        tab.page.keyboard.insert_text(key)
        tab.page.keyboard.press("Enter")
        return tab

    def test_the_page_asks_for_the_key_and_keeps_it_only_if_told(self, guarded, visit):
        tab = visit(guarded, "/llm/")
        expect(tab.page.get_by_role("heading", name="This server needs an API key")).to_be_visible()
        assert tab.page.request.get(f"{guarded.url}/page/facts").json() == {"isAdmitted": False, "models": []}
        expect(self.unlock(tab, "wrong").problem).to_have_text("The server does not accept that key.")
        expect(self.unlock(tab).draft).to_be_focused()
        tab.page.reload()
        expect(tab.draft).to_be_visible()
        expect(visit(guarded, "/llm/", tab.page.context).state).to_have_text("Locked")

        tab.field("Remember it on this device").check()
        expect(visit(guarded, "/llm/", tab.page.context).draft).to_be_visible()

    def test_choosing_a_model_loads_it_and_all_stays_under_the_root(self, guarded, visit):
        tab = self.unlock(visit(guarded, "/llm"))
        expect(tab.notice).to_contain_text("No model is loaded")
        tab.set({"Max tokens": 3})
        for name in ("other", "roomy"):
            tab.field("Model").select_option(name)
            tab.ask("Hello")
            expect(tab.notes.last).to_contain_text(f"{name} · ")
            assert guarded.status()["serving"]["source"].endswith(name)
        assert all(request.url.startswith(f"{guarded.url}/llm/") for request in tab.requests[1:])
        assert tab.page.get_by_role("link", name="API routes").get_attribute("href") == "/llm/docs"

    def test_a_server_that_dies_mid_answer_leaves_what_it_wrote(self, guarded, visit):
        assert guarded.complete(model="roomy").is_success
        tab = ready(self.unlock(visit(guarded, "/llm/")))
        tab.add_to_requests({"ignore_eos": True})
        tab.send("a")
        expect(tab.notes).to_contain_text("token")
        guarded.process.kill()
        expect(tab.problem).to_have_text("The connection broke before the answer was complete.")
        expect(tab.notes).to_contain_text("cut off")
        expect(tab.state).to_have_text("Offline")
        tab.page.close()
        tab.excuse("net::ERR_")
