"""Sets text in Markdown so that it stays text: GitHub finds no mention, link or markup in it."""

import html
import re
from urllib.parse import quote

from rocm_ci.text import one_line, printable

ICONS = {"green": "✅", "red": "❌", "unsound": "⛔"}

_PLAIN_WORD = re.compile(r"""[("']*(?:[^\W_]|[-+=,./%;'"…])*(?:[^\W_]|[…%])?[)"'.,;:?!]*""")
_LINK_LIKE = re.compile(r"www\.|GH-\d|//", re.IGNORECASE)
_WORDS = re.compile(r"`([^`]+)`|(\S+)")
_UNSAFE_IN_LINK = re.compile(r"[^\w:/?#=&%.+~@,;-]")
_PUNCTUATION = re.compile(r"[^\w\s.,=/-]|_")


def code(text: str) -> str:
    """Sets text as inline code, where GitHub finds no mention, reference or address."""
    line = one_line(text, 2000)
    if not re.search(r"[`<|]", line):
        return f"`{line}`" if line else ""
    return f"<code>{_PUNCTUATION.sub(lambda found: f'&#{ord(found[0])};', line)}</code>"


def prose(text: str) -> str:
    """A sentence, with each word that Markdown might act on set as code."""

    def word(found: re.Match[str]) -> str:
        plain = found[2] and len(found[2]) < 80 and _PLAIN_WORD.fullmatch(found[2])
        return found[2] if plain and not _LINK_LIKE.search(found[2]) else code(found[1] or found[2])

    line = _WORDS.sub(word, one_line(text, 2000)).replace("``", "` `")
    return re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", line)  # It would begin a list or a rule.


def block(text: str, language: str = "") -> str:
    text = printable(text)
    if re.search(r"```|<", text):
        return f"<pre>{html.escape(text, quote=False).replace('`', '&#96;')}</pre>"
    return f"```{language}\n{text}\n```"


def link(address: str, word: str) -> str:
    """`word` is Markdown already."""
    return f"[{word}]({_UNSAFE_IN_LINK.sub(lambda found: quote(found[0]), address)})"


def with_compare(sentence: str, address: str | None) -> str:
    """A sentence about some commits, and the link to their changes if there is one."""
    return prose(sentence) + (f" {link(address, 'Compare')}" if address else "")
