"""The HTML of each view, as Jinja templates that escape every value that is not marked `safe`."""

import html

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("kit.views"),
    finalize=lambda value: value if hasattr(value, "__html__") else html.escape(str(value)),
)


def render_html(name: str, **context: object) -> str:
    """Render the file `name`.html.j2 of this package with the variables in `context`."""
    return _ENVIRONMENT.get_template(f"{name}.html.j2").render(context)
