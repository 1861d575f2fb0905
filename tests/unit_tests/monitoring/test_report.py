import json
from html.parser import HTMLParser

from megatron_ext import api
from megatron_ext.monitoring.report import chart
from megatron_ext.monitoring.spending import hours_spent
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


def test_points_above_each_other_are_no_curve():
    lines = [[(0, 1.0)], [(0, 1.0), (0, 2.0)], [(0, 1.0), (1, 1.0)]]
    assert [chart("", {"line": points}).has_a_curve for points in lines] == [False, False, True]


def test_the_page_counts_every_command_and_has_no_chart_of_one_point(tiny_run, tiny_data, tmp_path):
    settings, folder = [*tiny_run, f"data.eval={tiny_data[1]}", "train.max_steps=2"], tmp_path / "run"
    api.cache_features(api.load_config(settings))
    train(*settings, "train.exit_after_steps=1")
    paused, hours = Page((folder / "report.html").read_text()), hours_spent(folder)["cpu"]
    assert ("svg" in paused.tags, "The run is not finished" in paused.text) == (False, True)
    train(*settings)
    assert hours_spent(folder)["cpu"]["train"] > hours["train"]
    text = Page((folder / "report.html").read_text()).text
    assert "hours on a CPU (" in text
    assert "cache_features " in text
