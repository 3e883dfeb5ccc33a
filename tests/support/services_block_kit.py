"""Validates a Slack message against Block Kit's documented limits, most of which `slack_sdk` does not check."""

import html
import re

from slack_sdk.models.blocks import Block

from .services_http import AcceptedMessage
from .services_markup import strip_backtick_code


def parse_slack_message(body):
    blocks = body.get("blocks", [])
    assert 0 < len(body["text"]) <= 4000 and len(blocks) <= 50
    texts, buttons = [body["text"]], []
    for block in blocks:
        assert Block.parse(block).to_dict() == block and len(block.get("block_id", "")) <= 255
        if block["type"] == "actions":
            buttons += parse_buttons(block)
            continue
        for text in block["elements"] if block["type"] == "context" else [block["text"]]:
            assert text["type"] == "mrkdwn" and text["verbatim"] is True and 0 < len(text["text"]) <= 3000
            texts.append(text["text"])
    full_text = "\n".join(texts)
    assert len(full_text) < 10_000 and not re.search("&(?!amp;|lt;|gt;)", full_text)
    # Slack interprets <…> even inside code.
    active_texts = [*map(strip_backtick_code, texts), *re.findall("<[^>]*>?", full_text)]
    return AcceptedMessage(html.unescape(full_text), "\n".join(active_texts), body, buttons=buttons)


def parse_buttons(block):
    buttons = block["elements"]
    assert 0 < len(buttons) <= 25 and len({button["action_id"] for button in buttons}) == len(buttons)
    for button in buttons:
        assert (button["type"], button["text"]["type"]) == ("button", "plain_text")
        assert 0 < len(button["text"]["text"]) <= 75 and 0 < len(button["value"]) <= 2000
        if dialog := button.get("confirm"):
            max_lengths = {"title": 100, "text": 300, "confirm": 30, "deny": 30}
            assert all(0 < len(dialog[key]["text"]) <= max_length for key, max_length in max_lengths.items())
    return [button | {"block_id": block.get("block_id", "generated")} for button in buttons]
