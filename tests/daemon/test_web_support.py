"""A browser for the web page's tests, what they check on every view, and proof that it can fail."""

import os
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.daemon.support import KEY, PATIENCE

HOSTILE = "<img src=x onerror=alert(1)><script>alert(2)</script><b id=planted>&amp;</b>"
DESKTOP = {"width": 1200, "height": 800}
PHONE = {"width": 360, "height": 740}

_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_FLAWS = """() => {
  const flaws = [];
  const channels = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (colour) => channels(colour).slice(0, 3)
    .map((v) => (v <= 10 ? v / 255 / 12.92 : ((v / 255 + 0.055) / 1.055) ** 2.4))
    .reduce((sum, v, i) => sum + v * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = (element) => {
    const colour = getComputedStyle(element).backgroundColor;
    return channels(colour)[3] === 0 ? behind(element.parentElement) : colour;
  };
  for (const element of document.querySelectorAll("html, body, body *")) {
    if (!element.checkVisibility({visibilityProperty: true})) continue;
    if (element.closest(".unseen")) continue;
    const style = getComputedStyle(element);
    const name = element.outerHTML.slice(0, 80);
    const canScroll = style.overflowX === "auto" || element === document.documentElement;
    if (canScroll && element.scrollWidth > element.clientWidth) flaws.push(`scrolls: ${name}`);
    if (element.matches("a, button, input, select, textarea, [role=button]")) {
      const label = element.ariaLabel || element.labels?.[0]?.textContent || element.textContent;
      if (!label.trim()) flaws.push(`unnamed: ${name}`);
      const { width, height } = (element.closest("label") ?? element).getBoundingClientRect();
      if (innerWidth < 500 && Math.min(width, height) < 44) flaws.push(`small: ${name}`);
    }
    const hasText = [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
    if (!hasText) continue;
    if (!(element instanceof SVGElement) && element.getBoundingClientRect().right > innerWidth) {
      flaws.push(`cut off: ${name}`);
    }
    const ink = element instanceof SVGElement ? style.fill : style.color;
    const ratio = light(ink) / light(behind(element));
    if (Math.max(ratio, 1 / ratio) < 4.5) flaws.push(`faint: ${name}`);
  }
  return flaws;
}"""
_FAILED_REQUEST = re.compile(r"Failed to load resource: .*?(\d{3}|net::)")


@pytest.fixture(scope="module")
def browser():
    """Not for the whole session: Playwright's event loop would be in other tests' way."""
    if not (program := shutil.which("chromium")):
        reason = "there is no chromium in PATH; see .ci/run"
        if os.environ.get("TERCEL_REQUIRE_SERVERS"):
            pytest.fail(reason)
        pytest.skip(reason)
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def visit(browser, serve):
    """Open a daemon's page, and fail the test on any error there or request to elsewhere.

    Chromium logs each refused request as an error; `failing` lists the statuses that a test causes,
    with `"net::"` for no answer. This asks for `serve`, so that pages close before their daemons.
    """
    contexts, faults = [], []

    def visit(daemon, address=f"/#key={KEY}", *, failing=(), **options):
        origin = str(daemon.base_url).rstrip("/")
        defaults = {"viewport": DESKTOP, "locale": "en-US", "reduced_motion": "reduce"}
        contexts.append(context := browser.new_context(base_url=origin, **defaults | options))
        context.set_default_timeout(PATIENCE * 1000)
        page = context.new_page()

        def on_console(message):
            failed = _FAILED_REQUEST.match(message.text)
            if message.type == "error" and not (failed and failed[1] in map(str, failing)):
                faults.append(message.text)

        def on_request(request):
            if not request.url.startswith(f"{origin}/") or KEY in request.url:
                faults.append(request.url)

        page.on("console", on_console)
        page.on("request", on_request)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.goto(address)
        return page

    yield visit
    for context in contexts:
        context.close()
    assert faults == []


def flaws(page):
    """Sideways scrolling, text that is cut off or under 4.5:1, and nameless or small controls."""
    found = []
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        found += page.evaluate(_FLAWS)
    return found


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def tab_to(page, target, key="Tab"):
    """Reach `target` by keyboard alone, and count the presses."""
    expect(target).to_be_visible()
    for presses in range(60):
        if target.evaluate("element => element === document.activeElement"):
            return presses
        page.keyboard.press(key)
    pytest.fail(f"{key} never reaches {target}")


def test_the_check_of_a_view_finds_each_kind_of_flaw(browser):
    with browser.new_page(viewport=PHONE) as page:
        page.set_content(
            '<body style="background: white"><p style="color: #999">Faint</p>'
            '<p style="width: 400px">Wide</p><button></button><p>Fine</p>'
        )
        found = flaws(page)

    kinds = {flaw.partition(":")[0] for flaw in found}
    assert kinds == {"faint", "scrolls", "cut off", "unnamed", "small"}
    assert not any(flaw.endswith("Fine</p>") for flaw in found)
