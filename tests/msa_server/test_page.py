"""The web page, in headless Chromium."""

import re

import pytest
from playwright.async_api import async_playwright, expect

from msa_core.proto import api
from tests.support import tiny
from tests.support.cluster import eventually, hold, listed, put, search, start_cluster
from tests.support.files import FILES
from tests.support.programs import program
from tests.support.web import serving_http

QUESTION = tiny.CASES[0]["question"]
MARKUP = """<script>window.ran = 1</script><img src=x onerror="window.ran = 1"></blockquote><h1>&amp; 😀</h1>"""
QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")
# Both names are this machine, and no other name resolves.
NAMES = "--host-resolver-rules=MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
async def browser():
    path = program("chromium", "chromium-browser", "google-chrome")
    async with (
        async_playwright() as playwright,
        await playwright.chromium.launch(executable_path=path, args=[*QUIET, NAMES]) as browser,
    ):
        yield browser


@pytest.fixture
async def page(browser):
    async with await browser.new_context() as context:
        opened, errors = await context.new_page(), []
        opened.on("pageerror", lambda error: errors.append(error))
        opened.on("dialog", lambda dialog: dialog.accept())
        yield opened
        assert not errors


async def ask(page, question):
    await page.get_by_label("Question").fill(question)
    await page.keyboard.press("Enter")


async def test_upload_watch_ask_and_follow_a_citation(page, web, loaded, monkeypatch):
    requested = []
    page.on("request", lambda request: requested.append(request.url))
    await page.goto(web.url)
    await page.get_by_label("Bank").fill("page")
    _, encoding = hold(monkeypatch, loaded.gateway.models.current.nodes, "encode")
    await page.locator("#files").set_input_files(tiny.CORPUS_FILE)
    await expect(page.locator("#upload-report")).to_contain_text("40 documents added")
    await expect(page.locator("#loading")).to_be_visible()
    await expect(page.locator("#stage")).to_contain_text("Encoding")
    encoding.set()
    await expect(page.locator("#loading")).to_be_hidden()
    await expect(page.locator("#documents li")).to_have_count(40)

    await ask(page, QUESTION)
    await expect(page.locator("#answer")).to_have_text("Orla Venn")
    await expect(page.locator("#citations blockquote")).to_have_text([tiny.CORPUS[26]])
    await expect(page.locator(".round")).to_have_count(len(tiny.CASES[0]["rounds"]))
    await expect(page.locator(".round .cited").first).to_have_text("[26] corpus.json#2611")
    await expect(page.locator(".legend").first).to_have_text(re.compile(r"routing \d.*prefill \d.*decode \d"))
    await expect(page.locator("#nodes tr")).to_have_count(6)
    await expect(page.locator("#nodes")).to_contain_text(re.compile(r"0 of [\d,]+ KV blocks"))
    await expect(page.locator("#shards .badge")).to_have_count(2)

    await page.locator("#citations").get_by_role("button").click()
    await expect(page.locator("#reader mark")).to_have_text(tiny.CORPUS[26])
    await page.keyboard.press("Escape")
    await page.get_by_label("Delete corpus.json#0", exact=True).click()
    await expect(page.locator("#documents li")).to_have_count(39)
    assert all(url.startswith(web.url) for url in requested)


async def test_it_says_what_was_left_out_and_cites_a_sheet(page, tmp_path):
    async with (
        start_cluster(tmp_path, tiny.ordinary(tmp_path / "model"), grpc=False) as cluster,
        serving_http(cluster.gateway) as server,
    ):
        await page.goto(server.url)
        await page.locator("#files").set_input_files(FILES / "saved-as/stock.xlsx")
        await expect(page.locator("#upload-report")).to_contain_text("hidden sheets (1)")
        await eventually(lambda: search(cluster.api, "Tractor"))
        await ask(page, "Item Tractor Rate")
        await expect(page.locator("#citations .source").first).to_contain_text("sheet Stock")
        await page.close()


async def test_an_unsupported_sentence_is_marked(page, tmp_path):
    async def inventing(route):
        await route.continue_(post_data=route.request.post_data_json | {"regex": "Zorblat Krell"})

    await page.route("**/ask", inventing)
    async with (
        start_cluster(tmp_path, tiny.ordinary(tmp_path / "model"), grpc=False, corpus=tiny.CORPUS) as cluster,
        serving_http(cluster.gateway) as server,
    ):
        await page.goto(server.url)
        await ask(page, QUESTION)
        await expect(page.locator("#answer .unsupported").first).to_have_attribute("title", re.compile("Zorblat"))
        await expect(page.locator("#notices")).to_contain_text("unsupported")
        await page.close()


async def test_a_dropped_document_full_of_markup_is_only_text(page, tmp_path):
    # An adapted model cites what routing finds, whatever it writes.
    async with (
        start_cluster(tmp_path, tiny.ordinary(tmp_path / "model"), grpc=False) as cluster,
        serving_http(cluster.gateway) as server,
    ):
        # Without the page's policy, which would hide a slip.
        page = await (await page.context.browser.new_context(bypass_csp=True)).new_page()
        await page.goto(server.url)
        name = "<img src=x onerror=window.ran=1>.txt"
        await page.evaluate(
            """([name, text]) => {
                const dataTransfer = new DataTransfer();
                dataTransfer.items.add(new File([text], name));
                dataTransfer.items.add(new File(["\\0\\x01\\x02\\x03".repeat(9)], name + ".exe"));
                document.getElementById("drop").dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
            }""",
            [name, MARKUP],
        )
        await expect(page.locator("#upload-report .problem")).to_contain_text(f"{name}.exe")
        await expect(page.locator("#documents .link")).to_have_text([name])
        await expect(page.locator("#loading")).to_be_hidden()
        await eventually(lambda: search(cluster.api, MARKUP))  # The page may not have seen that it is loading.
        await ask(page, MARKUP)
        await expect(page.locator("#citations blockquote")).to_have_text([MARKUP])
        await expect(page.locator(".round .cited")).to_contain_text(name)
        await page.locator("#citations").get_by_role("button").click()
        await expect(page.locator("#reader mark")).to_have_text(MARKUP)
        assert await page.evaluate("window.ran") is None
        assert await page.locator("body img, body script, main h1, dialog h1").count() == 0
        await page.context.close()


async def test_it_asks_for_a_key_and_shows_errors_and_stops_an_answer(page, tmp_path, monkeypatch):
    async with start_cluster(tmp_path, grpc=False) as cluster, serving_http(cluster.gateway) as server:
        await put(cluster.api, ["text"])
        key = api.Key(name="root", grants=[{"bank": "*", "scope": api.SCOPE_ADMIN}])
        secret = (await cluster.api.create_key(api.CreateKeyRequest(key=key))).secret
        await page.goto(server.url)
        for typed, shown in (("wrong", "isn't valid"), (secret, None)):
            await page.get_by_label("needs an API key").fill(typed)
            await page.keyboard.press("Enter")
            await expect(page.locator("#key-problem" if shown else "#bank-size")).to_contain_text(shown or "1 document")
        await ask(page, " ")
        await expect(page.locator("#notices")).to_have_text("the question is empty")

        began, _ = hold(monkeypatch, cluster.memory[0], "score")
        await ask(page, "q")
        await began.wait()
        await page.get_by_role("button", name="Stop").click()
        await eventually(lambda: not cluster.gateway.requests.count)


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
