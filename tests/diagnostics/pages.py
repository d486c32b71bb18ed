"""A written report, read back as a browser would."""

import base64
from html.parser import HTMLParser
from xml.etree import ElementTree


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.pictures, self.pieces, self.headings = set(), [], {}, [], []
        self.feed(path.read_text(encoding="utf-8"))
        self.text = "".join(self.pieces)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        self.tags.add(tag)
        self.links += [attributes[key] for key in ("src", "href") if key in attributes]
        if tag == "img":
            svg = ElementTree.fromstring(base64.b64decode(attributes["src"].partition(",")[2]))
            self.pictures[attributes["alt"]] = [e.text for e in svg.iterfind(".//{*}text")]

    def handle_data(self, data):
        self.pieces.append(data)
        if self.lasttag == "h2" and data.strip():
            self.headings.append(data)
