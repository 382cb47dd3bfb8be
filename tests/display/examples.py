"""Fixed structures and reports, so that display tests do not depend on identification."""

import io
from html.parser import HTMLParser

from rich.console import Console

from ata_integrations.display.terminal import print_structure
from ata_integrations.structure import Group, Span, Structure, SubTask


class ParsedHtml(HTMLParser):
    """The tag names and the text content of an HTML fragment."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def capture_structure_output(structure):
    console = Console(file=io.StringIO(), width=200)
    print_structure(structure, console)
    return console.file.getvalue()


def find_span(prompt, text, span_type=SubTask, **fields):
    start = prompt.index(text)
    return span_type.from_range(prompt, start, start + len(text), **fields)


def build_parallel_structure(*questions):
    numbered = list(enumerate(questions, 1))
    prompt = "Answer these.\n" + "\n".join(f"{number}. {text}" for number, text in numbered)
    leaves = [
        find_span(prompt, text, label=find_span(prompt, f"{number}.", Span))
        for number, text in numbered
    ]
    return Structure(text=prompt, root=Group(kind="parallel", children=leaves, independent=True))


def build_nested_structure():
    prompt = "If it rains, name a film, then review it. Otherwise name a park. Be brief."
    steps = [find_span(prompt, "name a film"), find_span(prompt, "review it", depends_on=(0,))]
    root = Group(
        kind="branch",
        children=[Group(kind="chain", children=steps), find_span(prompt, "name a park")],
        conditions=[find_span(prompt, "it rains", Span), None],
    )
    return Structure(text=prompt, root=root, binding=find_span(prompt, "Be brief", Span))


def build_report(structure, *outcomes, mode="sequential", notes=()):
    """Build a report from one (answer, status) pair per leaf of ``structure``."""
    leaves = [] if structure.kind == "none" else structure.leaves()
    subtasks = [
        leaf.model_dump(include={"text", "start", "end"}) | {"answer": answer, "status": status}
        for leaf, (answer, status) in zip(leaves, outcomes, strict=True)
    ]
    return {"kind": structure.kind, "mode": mode, "subtasks": subtasks, "notes": list(notes)}


def build_answered_report(first_answer, second_answer):
    structure = build_parallel_structure("One?", "Two?")
    return build_report(structure, (first_answer, "answered"), (second_answer, "answered"))
