"""The machine's own Chromium and Firefox, headless, and an accessibility check."""

import contextlib
import subprocess
from functools import cache
from pathlib import Path

from playwright.async_api import async_playwright

from tests.support.programs import program

_QUIET = ("--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update")
# Names under .example are this machine, and no other name resolves.
_NAMES = "--host-resolver-rules=MAP *.example 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
# An unmodified Firefox can't emulate these.
_NO_EMULATION = dict.fromkeys(("color_scheme", "reduced_motion", "forced_colors", "contrast"), "null")
_AXE = "axe-core@4.14.1"


@contextlib.asynccontextmanager
async def launched(name):
    async with async_playwright() as playwright:
        if name == "chromium":
            path = program("chromium", "chromium-browser", "google-chrome")
            browser = await playwright.chromium.launch(executable_path=path, args=[*_QUIET, _NAMES])
        else:
            path = program("firefox-esr", "firefox")
            only_loopback = {"network.dns.disabled": True}
            browser = await playwright.firefox.launch(
                channel="moz-firefox", executable_path=path, firefox_user_prefs=only_loopback
            )
        async with browser:
            yield browser


def new_context(browser, **options):
    return browser.new_context(**_NO_EMULATION | options)


async def violations(page):
    """Of WCAG 2.2 AA and of common good practice, as axe finds them."""
    await page.evaluate(_axe() + ";null")
    found = await page.evaluate("axe.run({ rules: { 'target-size': { enabled: true } } }).then((r) => r.violations)")
    return [(rule["id"], node["html"], node["failureSummary"]) for rule in found for node in rule["nodes"]]


@cache
def _axe():
    folder = Path(__file__).parents[2] / ".cache" / _AXE
    script = folder / "node_modules/axe-core/axe.min.js"
    if not script.exists():
        command = [program("npm"), "install", "--silent", "--no-audit", "--ignore-scripts", "--prefix", folder, _AXE]
        subprocess.run(command, check=True, timeout=200)
    return script.read_text()
