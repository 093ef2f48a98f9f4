"""Names such as `a_b & 50% $x$` or `α` written so that each format shows them as text."""

import re

_GREEK = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho
varsigma sigma tau upsilon phi chi psi omega""".split()  # noqa: SIM905
_CAPITALS = r"""A B \Gamma \Delta E Z H \Theta I K \Lambda M N \Xi O \Pi P - \Sigma T \Upsilon
\Phi X \Psi \Omega""".split()  # noqa: SIM905
_MATHS = {chr(0x3B1 + i): rf"\{name}" for i, name in enumerate(_GREEK)}
_MATHS["\u03bf"] = "o"  # LaTeX has no omicron.
_MATHS |= {chr(0x391 + i): rf"\mathrm{{{name}}}" for i, name in enumerate(_CAPITALS)}
_MATHS |= {"±": r"\pm", "·": r"\cdot", "×": r"\times", "−": "-", "→": r"\to", "∞": r"\infty"}
_MATHS |= {"≤": r"\leq", "≥": r"\geq", "≈": r"\approx", "↑": r"\uparrow", "↓": r"\downarrow"}
_LATEX = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # After \\ or \midrule, a bracket or a star would be read as an argument.
    "*": "{*}",
    "\n": " ",
    "–": "--",
    "†": r"\dag{}",
}
_LATEX |= {character: f"${command}$" for character, command in _MATHS.items()}


def latex(text: object, maths: bool = False) -> str:
    """With `maths`, whatever stands between dollar signs is left as it is."""
    parts = re.split(r"(\$[^$]+\$)", str(text)) if maths else [str(text)]
    return "".join(p if i % 2 else p.translate(str.maketrans(_LATEX)) for i, p in enumerate(parts))


def markdown(text: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", str(text)).replace("\n", " ")


def markdown_table(rows: list[list[str]], labels: int, note: str) -> str:
    """The first row is the head, and the first `labels` columns stand to the left."""
    rule = [":--" if column < labels else "--:" for column in range(len(rows[0]))]
    lines = [f"| {' | '.join(row)} |" for row in (rows[0], rule, *rows[1:])]
    return "\n".join([*lines, "", markdown(note)]).rstrip() + "\n"
