"""Reads the HTML pages that Shardline writes."""

import re
from html.parser import HTMLParser

HARMLESS_TAGS = (
    "html|head|meta|style|title|body|h1|h2|p|section|dl|div|dt|dd|ul|li|b|table|tr|th|td|small"
    "|svg|g|line|text|path|rect|circle"
)
WIDTH, HEIGHT = 500, 1000  # of every drawing


class Page(HTMLParser):
    """A page's elements, as dicts of their attributes, `tag`, `section` and `text`.

    Reading one checks that its tags nest, and that it refers to nothing outside itself.
    """

    def __init__(self, path):
        super().__init__()
        self.elements, self.unclosed = [], []
        self.feed(path.read_text(encoding="utf-8"))
        assert not self.unclosed
        assert not re.search(r"url\(|@import", self.find("style")[0]["text"])

    def handle_starttag(self, tag, attributes):
        assert re.fullmatch(HARMLESS_TAGS, tag)
        for name, value in attributes:
            assert not re.search("href|src|style|^on", name)
            assert not re.search("nan|inf|//", value)
        element = dict(attributes, tag=tag, text="")
        element["section"] = next((each["id"] for each in self.unclosed if "id" in each), None)
        self.elements.append(element)
        if tag != "meta":
            self.unclosed.append(element)

    def handle_endtag(self, tag):
        assert self.unclosed.pop()["tag"] == tag

    def handle_data(self, data):
        for element in self.unclosed[-2:]:
            element["text"] += data

    def find(self, tag, section=None):
        return [e for e in self.elements if e["tag"] == tag and section in (None, e["section"])]

    def texts(self, tag, section=None):
        return [element["text"] for element in self.find(tag, section)]

    def table(self, section):
        """The rows of a section's table, as lists of texts."""
        rows = []
        for element in self.elements:
            if element["section"] == section and element["tag"] == "tr":
                rows.append([])
            elif element["section"] == section and element["tag"] in ("th", "td"):
                rows[-1].append(element["text"])
        return rows

    def lines(self, section):
        """For each chart of a section, its lines' vertices by name."""
        charts, name = [], None
        for element in self.elements:
            if element["section"] != section:
                continue
            if element.get("class") == "chart":
                charts.append({})
            elif element["tag"] == "g":
                name = element["text"].strip()
            elif element.get("class") == "curve":
                vertices = re.findall(r"[ML]([\d.]+) (\d+)", element["d"])
                charts[-1][name] = [(float(x), float(y)) for x, y in vertices]
        return charts
