"""HTML from the templates beside this file. Whatever is put into them stays text."""

import re
from importlib import resources
from typing import Any

import jinja2
from markupsafe import Markup, escape

from fedcmi_flwr.helpers.text import printable


def fill(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_source),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["code"] = _code
    return environment.get_template(template).render(values)


def _source(name: str) -> str:
    # The templates are HTML. They end in .md because Flower bundles only a few kinds of file.
    return resources.files(__package__).joinpath(f"{name}.jinja.md").read_text(encoding="utf-8")


def _code(text: str) -> Markup:
    """Escaped text, with what stands between backticks as code."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text)))))
