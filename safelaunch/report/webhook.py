"""Post a notification to a --notify URL, as JSON that Slack, Mattermost, Discord and Teams accept.

These calls block. delivery.py makes them in a process of its own, with a timeout.
"""

import html
import random
import re
import time
from base64 import b64encode
from collections.abc import Mapping
from urllib.error import HTTPError
from urllib.parse import unquote_to_bytes, urljoin, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from .. import __version__
from ..base import timings, wire
from ..base.errors import Refusal
from ..base.types import Json
from ..base.words import shorten

_MOST_TRIES = 6
_REDIRECTS = (301, 302, 307, 308)
_TOO_MANY_REQUESTS = 429
_TEAMS_HOSTS = r"\.(logic\.azure|powerplatform|webhook\.office)\.com$"
_SLACK_LIMIT = 3900  # characters in a message
_DISCORD_LIMIT = 1900


class _NoRedirects(HTTPRedirectHandler):
    """Makes a redirect raise HTTPError, so that `post` can repeat the POST at the new address."""

    def redirect_request(self, *_: object) -> None:
        """Do not follow the redirect. urllib would follow it with a GET, and drop the message."""


def post(url: str, event: str, text: str, facts: Mapping[str, str]) -> None:
    """Post the text, following redirects and retrying if the server asks us to slow down.

    `event` and `facts` become extra keys of the JSON. Any failure raises an exception.
    """
    body = wire.encode(_body(url, event, text, facts))
    for tries in range(1, _MOST_TRIES + 1):
        try:
            build_opener(_NoRedirects).open(_request(url, body)).close()
            return
        except HTTPError as error:
            if tries == _MOST_TRIES or error.code not in (*_REDIRECTS, _TOO_MANY_REQUESTS):
                raise
            if error.code in _REDIRECTS:
                url = _redirect_target(url, error.headers.get("Location", ""))
            else:
                time.sleep(_retry_delay(error.headers.get("Retry-After", "")))


def _retry_delay(retry_after: str) -> float:
    """Return the seconds that a Retry-After header asks for, plus a random amount.

    The jobs of a sweep fail together, and must not all retry at the same moment.
    """
    digits = re.match(r"[0-9]+", retry_after)
    seconds = int(digits[0]) if digits else 0
    return seconds + timings.TICK * random.uniform(0.5, 1)


def _body(url: str, event: str, text: str, facts: Mapping[str, str]) -> Json:
    """Return the message. Slack and Mattermost read its key `text`, and Discord reads `content`."""
    # Nothing that the job has printed may end the code block, make a link, or mention a person.
    # A zero-width space after `@` prevents a mention. Slack writes links and mentions in `<...>`.
    text = text.replace("`", "'").replace("@", "@\u200b")
    for_slack = re.sub(r"<(?!\w+>)[^<>\n]*>?", lambda m: html.escape(m[0], quote=False), text)
    body: dict[str, object] = {
        "event": event,
        "text": f"```\n{shorten(for_slack, _SLACK_LIMIT)}```",
        "content": f"```\n{shorten(text, _DISCORD_LIMIT)}```",
        **{key: value or None for key, value in facts.items()},
    }
    if re.search(_TEAMS_HOSTS, urlsplit(url).hostname or ""):
        body.update(type="message", attachments=[_card_for_teams(shorten(text, _SLACK_LIMIT))])
    return body


def _card_for_teams(text: str) -> Json:
    """Return an Adaptive Card. A Teams workflow accepts a message without one, and drops it."""
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [block]}
    return {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}


def _request(url: str, body: bytes) -> Request:
    """Build the POST request. A `user:password@` in the URL becomes basic authentication."""
    # Discord rejects urllib's default User-Agent.
    headers = {"Content-Type": "application/json", "User-Agent": f"safelaunch/{__version__}"}
    login, _, _host = urlsplit(url).netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {b64encode(unquote_to_bytes(login)).decode()}"
        url = url.replace(f"{login}@", "", 1)
    return Request(url, body, headers)


def _redirect_target(url: str, location: str) -> str:
    """Return the URL to which a redirect leads. Refuse another host, or a change from https."""
    old = urlsplit(url)
    new = urlsplit(urljoin(url, location))
    if new.hostname != old.hostname or new.scheme not in (old.scheme, "https"):
        raise Refusal("it redirects to another host, or away from https; give the new address")
    return new.geturl()
