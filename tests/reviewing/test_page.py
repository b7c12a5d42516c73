"""The review page in Chromium, served by the real command."""

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import expect

import fedsift

pytestmark = pytest.mark.slow

HOSTILE = "<img src=x onerror=alert(1)>"


class Tab:
    """It must load nothing from elsewhere, and raise no error."""

    def __init__(self, browser, address):
        self.page, self.complaints = browser.new_page(viewport={"width": 420, "height": 800}), []
        self.page.on("pageerror", lambda error: self.complaints.append(str(error)))
        self.page.on(
            "request", lambda r: r.url.startswith(address) or self.complaints.append(r.url)
        )
        self.page.goto(address)
        self.wait()

    def wait(self):
        self.page.wait_for_selector("body[aria-busy=false]")

    def press(self, *keys):
        """Return the number of the row that was shown."""
        row = int(self.text("where").split()[-1])
        for key in keys:
            self.page.keyboard.press(key)
        self.wait()
        return row

    def click(self, selector):
        self.page.click(selector)
        self.wait()

    def choose(self, **filters):
        for name, value in filters.items():
            self.page.select_option(f"[name={name}]", value)
            self.wait()

    def text(self, id):
        return self.page.text_content(f"#{id}")


@pytest.fixture
def tab(browser):
    tabs = []
    yield lambda address: tabs.append(Tab(browser, address)) or tabs[-1]
    for each in tabs:
        assert each.page.evaluate("document.documentElement.scrollWidth") <= 420
        assert not each.complaints
        each.page.close()


@pytest.fixture
def out(audit, blobs):
    table = blobs([HOSTILE, "drop", "plain"] * 40).assign(site=np.repeat(["<b>1</b>", "z"], 60))
    table["<i>ref</i>"] = [f"<script>alert({n})</script>" for n in range(120)]
    table.loc[:29:6, "label"] = "plain"
    return audit(table, "data.drop=<i>ref</i>", label="label", site="site")["out"]


def stored(out):
    return fedsift.load(out).audits().query("decision != ''").set_index("row")["decision"].to_dict()


def test_each_key_is_on_disk_at_once_and_outlives_a_kill(out, served, tab):
    address, process = served(out)
    one, rows = tab(address), fedsift.load(out).audits().set_index("row")
    one.choose(order="suspicion")
    assert (one.text("given"), one.text("suggested")) == ("plain", HOSTILE)
    assert "x0" in one.text("signs")
    assert one.page.locator("#similar tr").count() == 5
    assert "<i>ref</i><script>alert(" in one.text("cells")
    assert not one.page.locator("main img, main i, main script").count()

    expected = {one.press("a"): HOSTILE, one.press("k"): "plain", one.press("2"): "drop"}
    expected |= {one.press("u"): "unsure", one.press("d"): "(drop)"}
    expected[one.press("c", "p", "l", "Enter")] = "plain"
    undone = one.press("k")
    one.press("z")
    assert one.text("where").endswith(f"row {undone}")
    process.kill()
    process.wait()

    assert stored(out) == expected
    assert list(expected) == rows["suspicion"].nlargest(6).index.tolist()
    one.press("k")
    assert one.text("message").startswith("Not saved. The review does not answer")
    assert tab(served(out)[0]).text("progress").startswith("6 of 120 decided")


def test_a_second_tab_cannot_overwrite_what_it_has_not_seen(out, served, tab):
    address, _ = served(out)
    one, two = tab(address), tab(address)
    row = one.press("2")
    assert two.press("3") == row
    assert "Not saved. Somebody else" in two.text("message")
    assert (two.text("decision"), stored(out)) == ("drop", {row: "drop"})
    two.press("3")
    one.press("z")
    assert stored(out) == {row: "plain"}


def test_the_list_the_filters_the_estimate_and_the_download(out, served, tab):
    one = tab(served(out)[0])
    assert one.text("noise") == "cannot tell: review 50 rows"
    for _ in range(20):
        one.press("a")
    assert "95% interval" in one.text("noise")
    one.click("#learn")
    assert one.text("message").startswith("20 decisions taught")

    one.click("#as-list")
    one.click("#later")
    assert one.text("range") == "51 to 100 of 100"
    one.choose(show="all", site="z", original=HOSTILE)
    assert one.text("range") == "1 to 20 of 20"
    assert one.page.is_visible("#unsampled")
    one.click("#listed tr[tabindex] >> nth=3")
    row = one.press("3")

    first_label = fedsift.load(out).corrected()["label"][0]
    with one.page.expect_download() as download:
        one.click("#download")
    labels = pd.read_csv(download.value.path())["label"]
    assert download.value.suggested_filename == "corrected.csv"
    assert (len(labels), labels[row], labels[0]) == (120, "plain", first_label)


def test_a_text_is_shown_with_its_telling_words(audit, served, tab):
    rng = np.random.default_rng(0)
    topics = [["goal", "match", "team"], ["oven", "flour", "bake"]]
    text = [f"note {n}: the {' and '.join(rng.choice(topics[n % 2], 3))}" for n in range(200)]
    labels = np.where(np.arange(200) % 2 == (np.arange(200) > 0), "cooking", "sport")
    one = tab(served(audit(pd.DataFrame({"text": text}), label=labels)["out"])[0])
    one.choose(order="suspicion")
    assert one.text("cells") == f"text{text[0]}"
    words = one.page.locator("#signs td:nth-child(2)").all_text_contents()
    assert {word.strip("“”") for word in words} == set(text[0].split()) & set(topics[0])


def test_an_image_is_shown_with_similar_ones(audit, stripes, served, tab):
    one = tab(served(audit(stripes, rounds=1)["out"])[0])
    expect(images := one.page.locator("#row img")).to_have_count(6)
    widths = images.evaluate_all(
        "all => Promise.all(all.map(i => i.decode().then(() => i.naturalWidth)))"
    )
    assert min(widths) >= 20
