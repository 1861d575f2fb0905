import json
from html.parser import HTMLParser

from tests.support.runs import train
from tests.support.targets import write_lines

MARKUP = '</pre><script>alert("x")</script><img src=x>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= dict(attributes).keys()

    def handle_data(self, data):
        self.text += data


def test_the_page_is_whole_and_self_contained_and_data_stays_text(tiny_run, tmp_path):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": MARKUP, "source": MARKUP}])
    train(*tiny_run, f"data.eval={prompts}", "eval.sample=true")
    page = Page((tmp_path / "run" / "report.html").read_text())
    assert page.tags.count("svg") == 7  # One evaluation is no curve.
    assert not {"script", "img", "link"} & set(page.tags)
    assert not {"src", "href"} & page.attributes
    assert page.text.count(MARKUP) == 2
    pieces = json.loads((tmp_path / "run" / "eval.json").read_text())["sample"]["pieces"]
    assert page.tags.count("mark") == 1 + sum(piece["guessed"] for piece in pieces)
