"""Text with maths in it, and how to write it in LaTeX, Markdown, HTML, figures and the terminal.

`mark_maths` puts each ``$...$`` that a user wrote between two characters which Unicode reserves
for a program's own use. Only what stands between those is maths. So any other string, such as a
variant's name or an error, can be joined to marked text and is still escaped in full.
"""

import re
import unicodedata
from collections.abc import Callable

from markupsafe import Markup, escape

_START = "\ufdd0"
_END = "\ufdd1"
_MARKED = re.compile(f"{_START}(.*?){_END}", re.DOTALL)
_BLANKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")  # with the control characters
_DOLLARS = re.compile(r"\\\$|\$((?:\\.|[^$\\])+)\$", re.DOTALL)  # an escaped dollar sign, or maths

# LaTeX's maths commands for characters that pdfLaTeX cannot set as text.
_GREEK = (
    "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
    "upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega"
)
_COMMANDS = {
    **dict(zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ", _GREEK.split(), strict=True)),
    **{"±": "pm", "×": "times", "·": "cdot", "≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq"},
    **{"→": "rightarrow", "←": "leftarrow", "↑": "uparrow", "↓": "downarrow", "∞": "infty"},
    **{"ℓ": "ell", "∈": "in", "√": "surd", "∼": "sim", "∇": "nabla", "∑": "sum"},
}
_LATEX_ESCAPES = str.maketrans(
    {
        **{character: f"$\\{command}$" for character, command in _COMMANDS.items()},
        **{character: f"\\{character}" for character in "&%#_{}"},
        "$": r"$\$$",  # in text, this and the dagger may come from a bitmap font
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\`{}",
        "[": "{[}",  # which, like *, would be an argument to the \\ that ends the row before
        "*": "{*}",
        "–": "--",
        "−": "$-$",
        "†": r"$^\dagger$",
    }
)
_SYMBOLS = {command: character for character, command in _COMMANDS.items()} | {
    "varepsilon": "ε",
    "varphi": "φ",
    "le": "≤",
    "ge": "≥",
    "to": "→",
}
_FONT_COMMAND = re.compile(r"\\(?:math[a-z]+|text[a-z]*|operatorname|boldsymbol|left|right)\b\s*")
_ACCENTS = {"hat": "\u0302", "tilde": "\u0303", "bar": "\u0304"}
_SCRIPT = re.compile(r"([_^])(?:\{([^{}]*)\}|(&\w+;|.))")  # a subscript or a superscript


def mark_maths(text: str) -> str:
    r"""Mark each ``$...$`` of a user's text as maths. ``\$``, or a lone ``$``, is a dollar sign.

    Raises:
        ValueError: A formula's braces do not match, which would break the whole document.
    """

    def mark(match: re.Match[str]) -> str:
        formula = match[1]
        if formula is None:
            return "$"
        depth = 0
        for character in re.sub(r"\\.", "", formula):
            depth += (character == "{") - (character == "}")
            if depth < 0:
                break
        if depth:
            raise ValueError("The braces in maths must match")
        return f"{_START}{formula}{_END}"

    return _DOLLARS.sub(mark, text)


def to_latex(text: str) -> str:
    """Return text for LaTeX, with all but its maths escaped."""
    return _convert(text, _escape_latex, _latex_maths)


def to_markdown(text: str) -> str:
    """Return text for a cell of a Markdown table."""

    def maths(formula: str) -> str:
        without_bars = formula.replace(r"\|", r"\Vert ").replace("|", r"\vert ")
        without_tags = without_bars.replace("<", r"\lt ").replace(">", r"\gt ")
        return f"${without_tags.strip()}$"

    return _convert(text, lambda words: re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", words), maths)


def to_html(text: str) -> Markup:
    """Return text for a page that runs no script. Maths keeps its symbols and its indices."""

    def script(match: re.Match[str]) -> str:
        tag = "sub" if match[1] == "_" else "sup"
        return f"<{tag}>{match[2] or match[3] or ''}</{tag}>"

    def maths(formula: str) -> str:
        tagged = _SCRIPT.sub(script, str(escape(_with_symbols(formula))))
        return f"<i>{_without_braces(tagged)}</i>"

    return Markup(_convert(text, lambda words: str(escape(words)), maths))


def to_plain(text: str) -> str:
    """Return text for the terminal, with the symbols of its maths as characters."""
    return _convert(text, str, lambda formula: _without_braces(_with_symbols(formula)))


def to_matplotlib(text: str) -> str:
    """Return text for a figure. Maths that matplotlib cannot set is written as plain text."""
    from matplotlib.mathtext import MathTextParser  # slow to import

    def words(plain: str) -> str:
        return plain.replace("$", r"\$")

    converted = _convert(text, words, _latex_maths)
    if _START in text:
        try:
            MathTextParser("path").parse(converted)
        except ValueError:
            return words(to_plain(text))
    return converted


def shortened(text: str, limit: int) -> str:
    """Cut the middle out of a text of more than ``limit`` characters. Its maths becomes plain."""
    plain = to_plain(text)
    if len(plain) <= limit:
        return text
    return f"{plain[: (limit - 1) // 2]}…{plain[-(limit // 2) :]}"


def _convert(text: str, words: Callable[[str], str], maths: Callable[[str], str]) -> str:
    """Put text on one line, and convert its words and its formulas, which alternate."""
    pieces = _MARKED.split(_BLANKS.sub(" ", text).strip())
    return "".join(
        maths(piece) if position % 2 else words(piece) for position, piece in enumerate(pieces)
    )


def _escape_latex(words: str) -> str:
    """Escape text for LaTeX. A hyphen before a number becomes a minus, and ``--`` stays two."""
    with_minus_signs = re.sub(r"(?<![^\s(\[=])-(?=\d)", "−", words)
    without_ligatures = re.sub(r"-(?=-)", "-\0", with_minus_signs)  # \0 will become {}
    composed = unicodedata.normalize("NFC", without_ligatures)
    return composed.translate(_LATEX_ESCAPES).replace("\0", "{}")


def _latex_maths(formula: str) -> str:
    escaped = re.sub(r"(?<!\\)[%#&]", r"\\\g<0>", formula)
    commands = {ord(character): f"\\{command} " for character, command in _COMMANDS.items()}
    return f"${escaped.translate(commands)}$"


def _with_symbols(formula: str) -> str:
    """Replace a formula's commands by characters, or failing that by their names."""
    plain = _FONT_COMMAND.sub("", formula)
    plain = re.sub(r"\\frac\{([^{}]*)\}\{([^{}]*)\}", r"\1/\2", plain)
    plain = re.sub(r"\\[,;:! ]", " ", plain)
    accented = r"\\(hat|tilde|bar)\s*\{?(\\[A-Za-z]+|.)\}?"
    plain = re.sub(accented, lambda match: match[2] + _ACCENTS[match[1]], plain)
    return re.sub(r"\\([A-Za-z]+|.)", lambda match: _SYMBOLS.get(match[1], match[1]), plain)


def _without_braces(formula: str) -> str:
    return formula.replace("{", "").replace("}", "")
