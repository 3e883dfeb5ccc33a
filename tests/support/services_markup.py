"""Parses each service's markup to find the text in which mentions and links are active."""

import re
from html.parser import HTMLParser

#: Mentions, links and code delimiters of every service.
MARKUP = "EVIL<!channel>@all<@U1>`<https://evil.example|x>```[x](https://evil.example)<b>*_EVIL"


def count_utf16_units(text):
    return len(text.encode("utf-16-le")) // 2


def strip_markdown_code(text):
    """Removes CommonMark code blocks and code spans."""
    prose = []
    fence = None
    for line in re.split(r"\r\n|\r|\n", text):
        fence_match = re.fullmatch(r" {0,3}(`{3,})([^`]*)", line)
        if fence is None and fence_match:
            fence = fence_match[1]
        elif fence is None:
            prose.append(re.sub(r"(?<![`\\])(`+)(?!`).+?(?<!`)\1(?!`)", " ", line))
        elif fence_match and len(fence_match[1]) >= len(fence) and not fence_match[2].strip():
            fence = None
    assert fence is None, "a code block is not closed"
    return "\n".join(prose)


def strip_backtick_code(text):
    """Removes code in Slack and Discord markup, where three backticks end a block at any position."""
    assert text.count("```") % 2 == 0, "a code block is not closed"
    return re.sub(r"`[^`\n]+`", " ", re.sub(r"```.*?```", " ", text, flags=re.S))


class HtmlValidator(HTMLParser):
    """Fails on a tag that is not allowed or not closed."""

    VOID_TAGS = ("meta", "br")

    def __init__(self, source, allowed_tags):
        super().__init__()
        self.allowed_tags = allowed_tags.split()
        self.open_tags = []
        self.links = []
        self.text = self.outside_code = ""
        self.feed(source)
        self.close()
        assert not self.open_tags, f"unclosed tags: {self.open_tags}"

    def handle_starttag(self, tag, attributes):
        assert tag in self.allowed_tags, f"<{tag}> is not allowed"
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if tag not in self.VOID_TAGS:
            self.open_tags.append(tag)

    def handle_endtag(self, tag):
        assert self.open_tags.pop() == tag

    def handle_data(self, data):
        if "head" not in self.open_tags:
            self.text += data
            if not {"code", "pre"} & set(self.open_tags):
                self.outside_code += data
