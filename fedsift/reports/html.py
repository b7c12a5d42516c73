"""The layout and macros of the self-contained pages, which may load nothing and run nothing.

Templates are strings in Python modules, because a Flower app bundle takes no .html files.
"""

from functools import cache

from jinja2 import DictLoader, Environment, StrictUndefined

_LAYOUT = """\
{% macro table(kind="", header=()) %}
<div class="wide"><table class="{{ kind }}">
{% if header %}<tr>{% for name in header %}<th>{{ name }}</th>{% endfor %}</tr>{% endif %}
{{ caller() }}</table></div>
{% endmacro %}
{% macro bar(share, text="") -%}
<span class="bar"><span style="width: {{ share|percent }}"></span></span>
{{- text or share|percent }}
{%- endmacro %}
{% macro svg(file) %}<div class="wide">{{ file[file.index("<svg"):]|safe }}</div>{% endmacro %}
<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<title>{{ title }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; background: #fff;
       max-width: 72rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h2 { margin: 2.2rem 0 .3rem }
h2 + p { margin-top: 0; color: #556 }
.lead { font-size: 1.1rem; background: #eef3fa; padding: .7rem 1rem; list-style-position: inside }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; overflow-wrap: normal }
th, td { padding: .25rem .7rem; border-bottom: 1px solid #dde; text-align: left }
th { vertical-align: bottom }
.rows th, .rows td { white-space: nowrap }
.heat td { text-align: right; padding: 0 }
.heat td:first-child { text-align: left; padding: .25rem .7rem }
.heat th + th { text-align: right }
.heat span { display: block; padding: .25rem .7rem; min-width: 1.5rem }
.bar { display: inline-block; width: 7rem; height: .7rem; margin-right: .5rem; background: #e8eaf0 }
.bar span { display: block; height: 100%; background: #c8452d }
.wrapped { display: block; min-width: 14rem; white-space: normal }
.long { display: block; width: 26rem; white-space: normal }
img { display: block; width: 96px; height: 96px; object-fit: contain }
svg { max-width: 100%; height: auto }
</style>
<h1>{{ title }}</h1>
{% block content %}{% endblock %}
</html>
"""

_ENVIRONMENT = Environment(
    loader=DictLoader({"layout": _LAYOUT}),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)
_ENVIRONMENT.filters |= {"grouped": "{:,}".format, "percent": "{:.1%}".format}
_compiled = cache(_ENVIRONMENT.from_string)  # a simulation may write thousands of sites' pages


def render(template: str, title: str, **values: object) -> str:
    """Fill a template, which for a whole page extends ``"layout"``. All values are escaped."""
    return _compiled(template).render(values, title=title)
