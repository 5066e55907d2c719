from html.parser import HTMLParser

from tercel.evals import calibrate, html_report

MARKUP = '</code><b id="x">a & b</b> {{ 7 * 7 }}'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_report_has_every_failure_and_every_chart(make_run):
    run = make_run([{"verdict": "wrong_call", "confidence": 0.2}] * 30 + [{"confidence": 0.9}])

    page = Page(html_report(run, against=make_run([{}] * 31), calibration=calibrate(run)))

    assert page.tags.count("article") == 30
    assert page.tags.count("figure") == 3
    assert "request 29" in page.text
    assert "request 30" not in page.text
    assert "After is right less often" in page.text


def test_the_report_needs_no_other_file_and_no_script(make_run):
    source = html_report(make_run([{}, {"verdict": "refusal"}]))
    page = Page(source)

    assert not {"script", "link", "img"} & set(page.tags)
    assert "src" not in page.attributes
    assert source.count("href=") == source.count('href="#')
    assert "url(" not in source


def test_text_from_users_and_models_stays_text(make_run):
    failure = {
        **dict.fromkeys(["id", "query", "reason", "text", "needs", "called"], MARKUP),
        **dict.fromkeys(["tags", "replies", "results"], (MARKUP,)),
        "history": ({"role": "user", "content": f"{MARKUP} \ud83d"},),
        "verdict": "wrong_call",
    }
    run = make_run([failure], model=MARKUP, instructions=MARKUP)

    source = html_report(run, against=make_run([{}], model=MARKUP))

    page = Page(source.encode().decode())
    assert "b" not in page.tags
    assert page.text.count(MARKUP) >= 10


def test_a_run_of_errors_alone_has_a_report(make_run):
    assert "0.0% right" in Page(html_report(make_run([{"verdict": "error"}]))).text
