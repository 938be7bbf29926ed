"""The page and a notebook's HTML, in a real browser."""

import browser
import pytest
from ledgers import point, write

from fedcmi_flwr import analyze, report

pytestmark = pytest.mark.skipif(not browser.PROGRAM, reason="it needs Chromium on the PATH")
HOSTILE = "<img src=missing.png><script>throw 1</script>" + "long" * 20


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with browser.tab(tmp_path_factory.mktemp("profile")) as opened:
        yield opened


@pytest.fixture
def ledger(tmp_path):
    return write(tmp_path, *(point({"model.name": name}) for name in ("mlp", HOSTILE)))


def test_the_browser_would_tell_of_an_error_and_a_request(tab, tmp_path):
    (tmp_path / "bad.html").write_text(HOSTILE)
    complaints, requests = tab.load(tmp_path / "bad.html", 800)
    assert any("exceptionDetails" in own for own in complaints)
    assert requests == [(tmp_path / "missing.png").as_uri()]


def test_the_page_loads_alone_and_fits_wide_and_narrow(tab, ledger):
    page = report.write(ledger)
    for width in (1280, 360):
        assert tab.load(page, width) == ([], [])
        assert HOSTILE in tab.value("document.querySelector('.answer').innerText")
        assert "I(L;V)" not in tab.value("document.body.innerText")
        tab.value("document.querySelectorAll('summary').forEach(own => own.click())")
        assert "I(L;V)" in tab.value("document.body.innerText")
        assert tab.value("document.documentElement.scrollWidth") <= width
        assert min(tab.value("[...document.images].map(own => own.naturalWidth)")) > 0


def test_a_result_leaves_the_rest_of_a_notebook_as_it_was(tab, ledger):
    cell = "<div id=other><p class=warning>a</p><table><tr><th>b<td class=label>c</table></div>"
    styles = """[document.body, ...document.querySelectorAll('#other *')].map(own => {
        const style = getComputedStyle(own);
        return [...style].filter(name => !/-size|width|height|origin/.test(name))
            .map(name => style[name]).concat(style.fontSize);
    })"""
    seen = []
    for html in ("", analyze(ledger)._repr_html_()):
        (ledger / "notebook.html").write_text(f"<!DOCTYPE html>{cell}{html}", encoding="utf-8-sig")
        assert tab.load(ledger / "notebook.html", 800) == ([], [])
        seen.append(tab.value(styles))
    assert seen[0] == seen[1]
    assert HOSTILE in tab.value("document.body.innerText")
