"""The web page, in headless Chromium and Firefox."""

import contextlib
import re

import pytest
from playwright.async_api import expect

from msa_core.proto import api
from msa_server.gateway.api import inference
from tests.support import tiny
from tests.support.browsers import launched, new_context, violations
from tests.support.cluster import delete, eventually, hold, listed, put, search, start_cluster
from tests.support.files import FILES, write
from tests.support.web import serving_http

QUESTION = tiny.CASES[0]["question"]
MARKUP = """<script>window.ran = 1</script><img src=x onerror="window.ran = 1"></blockquote><h1>&amp; 😀</h1>"""

only_chromium = pytest.mark.parametrize("browser", ["chromium"], indirect=True)
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module", params=["chromium", pytest.param("firefox", marks=pytest.mark.long)])
async def browser(request):
    async with launched(request.param) as opened:
        yield opened


@pytest.fixture
async def page(browser):
    async with await new_context(browser) as context:
        opened, errors = await context.new_page(), []
        opened.on("pageerror", lambda error: errors.append(error))
        yield opened
        assert not errors


@pytest.fixture(scope="module")
async def adapted(tmp_path_factory):
    """An adapted model cites what routing finds, whatever it writes."""
    folder = tmp_path_factory.mktemp("page")
    async with (
        start_cluster(folder, tiny.ordinary(folder / "model"), grpc=False) as cluster,
        serving_http(cluster.gateway) as server,
    ):
        cluster.url = server.url
        yield cluster


@pytest.fixture
def bank(browser, request):
    """A name that no other test uses."""
    return f"{browser.browser_type.name}-{request.node.originalname[5:45]}"


@pytest.fixture
def asked(monkeypatch):
    """The questions that reach the gateway. Each is answered with the first of `asked.replies`, if there are any."""

    class Asked(list):
        replies = ()

    seen, ask = Asked(), inference.InferenceCalls._ask

    def noting(self, request):
        seen.append(request)
        if seen.replies:
            request.decoding.regex = "".join(f"\\x{{{ord(each):x}}}" for each in seen.replies[0])
        return ask(self, request)

    monkeypatch.setattr(inference.InferenceCalls, "_ask", noting)
    return seen


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


async def ask(page, question):
    await page.get_by_label("Question").fill(question)
    await page.keyboard.press("Enter")
    await expect(button(page, "Retry")).to_be_visible()


async def sign_in(page, secret):
    await page.get_by_label("needs an API key").fill(secret)
    await page.keyboard.press("Enter")


async def test_upload_watch_ask_and_follow_a_citation(page, web, loaded, bank, monkeypatch):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(web.url)
    await button(page, "New bank").click()
    for name in ("a bad/name", bank):
        await page.get_by_label("Name", exact=True).fill(name)
        await page.keyboard.press("Enter")
        if name != bank:
            await expect(page.get_by_role("alert")).to_contain_text("A name has up to 64 letters")
    await expect(page).to_have_url(f"{web.url}/?bank={bank}")
    await page.reload()

    _, encoding = hold(monkeypatch, loaded.gateway.models.current.nodes, "encode")
    await page.locator("#files").set_input_files(tiny.CORPUS_FILE)
    await expect(page.locator("#upload-report")).to_contain_text("40 documents added, encoding")
    await expect(page.locator("#loading")).to_contain_text("Encoding")
    encoding.set()
    await expect(page.locator("#loading")).to_be_hidden()
    await expect(page.locator("#documents li")).to_have_count(40)
    assert len(await listed(loaded.api, bank)) == len(await listed(loaded.api)) == 40

    await ask(page, QUESTION)
    await expect(page.locator(".answer")).to_have_text("Orla Venn1")
    await page.get_by_text("How this was found").click()
    await expect(page.locator(".picture .cited")).to_have_text(re.compile(r"^corpus.json#26 #2611.*source 1$"))
    await expect(page.locator(".legend")).to_have_text(re.compile(r"routing \d.*prefill \d.*decode \d"))
    await expect(page.locator("#nodes tr")).to_have_count(6)
    await page.get_by_role("button", name="Source 1").click()
    await expect(page.locator("#reader mark")).to_have_text(tiny.CORPUS[26])
    await page.keyboard.press("Escape")

    await button(page, "Delete bank").click()
    await button(page, "Delete").click()
    await expect(page).to_have_url(f"{web.url}/?bank=default")
    await expect(page.locator("#bank option", has_text=bank)).to_have_count(0)
    assert all(url.startswith(web.url) for url in requested)


async def test_a_conversation_goes_on_and_survives_a_reload(page, adapted, bank, asked, monkeypatch):
    asked.replies = ["In 1921."]
    await put(adapted.api, {"a": "Orla Venn built it in 1921."}, bank)
    await page.goto(f"{adapted.url}/?bank={bank}")
    await page.get_by_label("Question").fill("Who built it?")
    await button(page, "Ask").dblclick()
    await expect(button(page, "Retry")).to_be_visible()
    await page.reload()
    await ask(page, "And when was that?")
    await button(page, "Retry").click()
    await eventually(lambda: len(asked) == 3)
    assert [[turn.text for turn in each.history] for each in asked] == [[], *[["Who built it?", "In 1921."]] * 2]
    await expect(page.locator(".answer.done")).to_have_count(2)

    await button(page, "New chat").click()
    await page.reload()
    await expect(page.locator(".hint")).to_be_visible()
    began, _ = hold(monkeypatch, adapted.memory[0], "score")
    await page.get_by_label("Question").fill("Slow?")
    await page.keyboard.press("Enter")
    await began.wait()
    await button(page, "Stop").click()
    await expect(page.locator(".notice")).to_have_text("Stopped")
    await eventually(lambda: not adapted.gateway.requests.count)
    assert not asked[-1].history
    await button(page, "Delete chat").click()
    await expect(page.get_by_label("Conversation").locator("option")).to_have_text(["New chat", "Who built it?"])


async def test_only_the_chosen_bank_is_shown_and_touched(page, adapted, bank, asked):
    asked.replies = ["Text."]
    for name in (bank, f"{bank}2"):
        await put(adapted.api, {"both": "Text.", name: "Text."}, name)
    await page.goto(f"{adapted.url}/?bank={bank}")
    await ask(page, "What?")
    await page.get_by_label("Bank", exact=True).select_option(f"{bank}2")
    assert bank not in await page.locator("#documents .link").all_inner_texts()
    assert not await page.locator(".turn").count()
    await button(page, "Delete both").click()
    await button(page, "Delete").click()
    await expect(page.locator("#documents .link")).to_have_text([f"{bank}2"])
    await page.go_back()
    await expect(page.locator("#documents .link")).to_have_text(["both", bank])
    await expect(page.locator(".turn")).to_have_count(1)
    await page.goto(f"{adapted.url}/?bank=no%20such/name")
    await expect(page.get_by_role("alert")).to_contain_text("“no such/name” can't name a bank")


async def test_one_of_many_documents_is_found_and_deleted_in_its_place(page, adapted, bank):
    await put(adapted.api, {f"doc-{n}": ("Text.", {"n": n}) for n in range(350)}, bank)
    await page.goto(f"{adapted.url}/?bank={bank}")
    rows = page.locator("#documents li")
    await button(page, "Show more").dblclick()
    await expect(rows).to_have_count(200)
    await button(page, "Delete doc-150").click()
    place = await page.locator("#documents").evaluate("(list) => list.scrollTop")
    await button(page, "Delete").click()
    await expect(rows.last).to_contain_text("doc-200")
    assert (
        await rows.count() == 200 and await page.locator("#documents").evaluate("(list) => list.scrollTop") == place > 0
    )

    await page.get_by_label("Select doc-0", exact=True).check()
    await page.get_by_label("Search by name").fill("DOC-34")
    await expect(rows).to_have_count(11)
    for typed in ("n", "n>=345, n!=349"):
        await page.get_by_label("Filter by metadata").fill(typed)
        await expect(page.get_by_role("alert")).to_have_count(int(typed == "n"))
    await expect(rows).to_have_count(4)
    await page.get_by_label("Select all shown").check()
    await button(page, "Delete 4 selected").click()
    await button(page, "Delete").click()
    await expect(page.get_by_text("No document matches.")).to_be_visible()
    assert {f"doc-{n}" for n in range(350)} - (await listed(adapted.api, bank)).keys() == {
        f"doc-{n}" for n in (150, 345, 346, 347, 348)
    }


async def test_nothing_is_overwritten_unasked(page, adapted, bank, tmp_path):
    async def upload(name, text, choice, outcome):
        await page.locator("#files").set_input_files(write(tmp_path / name, text))
        if choice:
            await button(page, choice).click()
        await expect(page.locator("#upload-report")).to_have_text(re.compile(re.escape(outcome)))

    await page.goto(f"{adapted.url}/?bank={bank}")
    await upload('a"b%22.txt', "One.", None, 'a"b%22.txt 1 document added')
    await upload('a"b%22.txt', "One.", None, "1 document unchanged")
    await upload('a"b%22.txt', "Two.", "Skip", "Skipped")
    await upload('a"b%22.txt', "Three.", "Keep both", 'a"b%22 (2).txt')
    await upload("x.csv", "id,text\nr,Four.\n", None, "x.csv 1 document added")
    await upload("y.csv", "id,text\nr,Five.\n", "Keep both", "y (2).csv 1 document added")
    await upload("z.csv", "id,text\nr,Six.\n", "Replace", "1 document replaced")
    expected = {'a"b%22.txt': "One.", 'a"b%22 (2).txt': "Three.", "y (2).csv/r": "Five.", "r": "Six."}
    assert await listed(adapted.api, bank) == expected


async def test_a_citation_opens_at_its_place_or_says_that_it_has_gone(page, adapted, bank, asked):
    async def opened(shown):
        await page.locator(".citations .link").first.click()
        await expect(page.locator("#reader")).to_contain_text(shown)
        marks = await page.locator("#reader mark").all_inner_texts()
        await page.keyboard.press("Escape")
        return marks

    asked.replies = ["Tractor."]
    await page.goto(f"{adapted.url}/?bank={bank}")
    await page.locator("#files").set_input_files(FILES / "saved-as/stock.xlsx")
    await expect(page.locator("#upload-report")).to_contain_text("hidden sheets (1)")
    await eventually(lambda: search(adapted.api, "Tractor", bank=bank))
    await ask(page, "Item Tractor Rate")
    id = await page.locator(".citations .link").first.inner_text()
    assert "Tractor" in (await opened("sheet Stock"))[0]
    await put(adapted.api, {id: "Something else entirely, which is at least as long as it was. " * 9}, bank)
    assert await opened("has changed since it was cited") == []
    await delete(adapted.api, id, bank=bank)
    assert await opened("has been deleted") == []


async def test_markdown_is_rendered_with_citations_beside_its_claims(page, adapted, bank, asked):
    asked.replies = [
        "- The **ferry** leaves at seven.\n- It is run by Zorblat Krell.\n\n[Go](javascript:x) ![a](b) <b>c</b>"
    ]
    await put(adapted.api, {"ferry": "😀 The mill grinds rye. The ferry leaves at seven."}, bank)
    await page.goto(f"{adapted.url}/?bank={bank}")
    await ask(page, "When does the ferry leave?")
    await expect(page.locator(".answer li")).to_have_text(
        ["The ferry leaves at seven.1", "It is run by Zorblat Krell.unsupported"]
    )
    await expect(page.locator(".answer li strong")).to_have_text("ferry")
    await expect(page.locator(".answer > p")).to_contain_text("Go a <b>c</b>")
    assert not await page.locator(".answer :is(a, img, b)").count()
    await page.locator(".answer .cite").first.click()
    await expect(page.locator("#reader mark")).to_have_text("The ferry leaves at seven.")


async def test_the_picture_follows_each_cited_passage_through_reranking(page, adapted, bank, asked, smol):
    asked.replies = ["Orla Venn."]
    await put(adapted.api, dict(enumerate(tiny.CORPUS)), bank, **tiny.WITH_RERANKER)
    await page.goto(f"{adapted.url}/?bank={bank}")
    await ask(page, QUESTION)
    await page.get_by_text("How this was found").click()
    await expect(page.locator(".picture thead")).to_have_text(re.compile("Routed.*Reranked.*In the prompt"))
    assert await page.locator(".picture .cited").count() == await page.locator(".citations li").count() > 0
    await expect(page.locator(".picture .cited").first).to_have_text(re.compile(r"^26 #26\d.*11source 1$"))


@only_chromium
async def test_a_dropped_document_full_of_markup_is_only_text(browser, adapted, bank, asked):
    # Without the page's policy, which would hide a slip.
    async with await new_context(browser, bypass_csp=True) as context:
        page, name = await context.new_page(), "<img src=x onerror=window.ran=1>.txt"
        asked.replies = [MARKUP]
        await page.goto(f"{adapted.url}/?bank={bank}")
        await expect(page.locator("#drop")).to_be_visible()
        await page.evaluate(
            """async ([name, text]) => {
                await new Promise((done) => setTimeout(done, 200));
                const dataTransfer = new DataTransfer();
                dataTransfer.items.add(new File([text], name));
                dataTransfer.items.add(new File(["\\0\\x01\\x02\\x03".repeat(9)], name + ".exe"));
                document.getElementById("drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
            }""",
            [name, MARKUP],
        )
        await expect(page.locator("#upload-report .problem")).to_contain_text(f"{name}.exe")
        await expect(page.locator("#documents .link")).to_have_text([name])
        await eventually(lambda: search(adapted.api, MARKUP, bank=bank))
        await ask(page, MARKUP)
        await expect(page.locator(".citations blockquote")).to_have_text([MARKUP])
        await expect(page.locator(".answer")).to_contain_text("<script>")
        await page.locator(".citations .link").click()
        await expect(page.locator("#reader mark")).to_have_text(MARKUP)
        assert await page.evaluate("window.ran") is None
        assert await page.locator("body img, body script, main h1").count() == 0


async def test_keys_and_a_server_that_goes_away(page, tmp_path):
    async def key(name, scope, bank, rate=0):
        key = api.Key(name=name, grants=[{"bank": bank, "scope": scope}], rate=rate)
        return (await cluster.api.create_key(api.CreateKeyRequest(key=key))).secret

    async with start_cluster(tmp_path, grpc=False) as cluster, contextlib.AsyncExitStack() as serving:
        server = await serving.enter_async_context(serving_http(cluster.gateway))
        await put(cluster.api, dict(enumerate(tiny.CORPUS)), "team")
        root, slow = await key("root", api.SCOPE_ADMIN, "*"), await key("slow", api.SCOPE_READ, "team", rate=0.01)
        await page.goto(server.url)
        for typed, shown in (("wrong", "isn't valid"), (f"“{slow}”", "U+201C"), (f"{slow}\u200b", "U+200B")):
            await sign_in(page, typed)
            await expect(page.get_by_role("alert")).to_contain_text(shown)
        await sign_in(page, f" {slow} ")
        await expect(page.locator("#documents li")).to_have_count(40)
        await page.wait_for_timeout(2500)
        await ask(page, QUESTION)
        await expect(page.locator(".answer")).to_contain_text("Orla Venn")
        assert page.url.endswith("?bank=team") and not await page.locator("#files, #cluster, .remove").count()

        await button(page, "Sign out").click()
        await expect(page.locator("#sign-in")).to_be_visible()
        assert await page.evaluate("localStorage.length") == 0 and not await page.locator("#workspace").count()
        await sign_in(page, root)
        await expect(page.locator("#nodes td:last-child")).to_have_text(["healthy"] * 4)
        await serving.aclose()
        await expect(page.locator("#nodes td:last-child")).to_have_text(["unknown"] * 4)
        await expect(page.locator("#health")).to_have_text("unreachable")


@only_chromium
@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360), ("dark", 1280), ("light", 360)])
async def test_it_is_accessible_by_keyboard_and_on_a_phone_in_light_and_dark(browser, web, scheme, width):
    async def press(name):
        """Reaches a control by Tab alone."""
        for _ in range(200):
            await page.keyboard.press("Tab")
            if (await page.evaluate("(e => e.ariaLabel ?? e.textContent)(document.activeElement)")).startswith(name):
                return await page.keyboard.press("Enter")
        raise AssertionError(f"Tab never reaches {name}")

    async def check():
        assert await violations(page) == []
        assert await page.evaluate("document.documentElement.scrollWidth") <= width

    async with await new_context(browser, color_scheme=scheme, viewport={"width": width, "height": 740}) as context:
        page = await context.new_page()
        await page.goto(web.url)
        await ask(page, QUESTION)
        await press("How this was found")
        await check()
        await press("Source 1")
        await expect(page.locator("#reader mark")).to_be_visible()
        await check()
        await page.keyboard.press("Escape")
        if width < 800:
            await press("Documents")
            await check()
        await press("Delete 0")
        await expect(page.get_by_role("dialog")).to_be_visible()
        await check()


@only_chromium
@pytest.mark.parametrize("site", ["elsewhere.example", "rebound.example"])
async def test_another_site_can_neither_read_nor_change_a_bank(page, web, loaded, site, monkeypatch):
    """Each site's page is our /health under its name. A rebound one calls that name too."""
    monkeypatch.setattr("msa_server.http.edge._HEADERS", [])  # Its page wouldn't have our policy.
    origin = web.url.replace("127.0.0.1", site)
    await page.goto(f"{origin}/health")
    seen = await page.evaluate(
        """async (server) => {
            const bank = `${server}/v1/banks/default`, body = new FormData();
            body.append("file", new File(["planted"], "planted.txt"));
            const calls = [
                fetch(`${bank}/files`, { method: "POST", body, mode: "no-cors" }),
                fetch(`${bank}/documents`),
                fetch(`${bank}/documents/0`, { method: "DELETE" }),
            ];
            return Promise.all(calls.map((call) => call.then((response) => response.text(), () => "")));
        }""",
        origin if site == "rebound.example" else web.url,
    )
    assert tiny.CORPUS[0] not in "".join(seen)
    assert list((await listed(loaded.api)).values()) == tiny.CORPUS
