"""A message to a URL, in a form that Slack, Mattermost and Discord all take."""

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

_MOST_TRIES, _MOVED, _TOO_MANY_REQUESTS = 6, (301, 302, 307, 308), 429
_TEAMS_HOSTS = r"\.(logic\.azure|powerplatform|webhook\.office)\.com$"
_SLACKS_MOST, _DISCORDS_MOST = 3900, 1900  # characters


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *_: object) -> None:
        """urllib would go on with a GET, and leave the message behind."""


def post(url: str, event: str, text: str, facts: Mapping[str, str]) -> None:
    # Nothing that the job has printed may break out of the block, link, or call anybody.
    text = text.replace("`", "'").replace("@", "@\u200b")
    for_slack = re.sub(r"<(?!\w+>)[^<>\n]*>?", lambda m: html.escape(m[0], quote=False), text)
    body: dict[str, object] = {
        "event": event,
        "text": f"```\n{shorten(for_slack, _SLACKS_MOST)}```",
        "content": f"```\n{shorten(text, _DISCORDS_MOST)}```",
        **{key: value or None for key, value in facts.items()},
    }
    if re.search(_TEAMS_HOSTS, urlsplit(url).hostname or ""):
        body.update(type="message", attachments=[_card_for_teams(shorten(text, _SLACKS_MOST))])
    for tries in range(1, _MOST_TRIES + 1):
        try:
            build_opener(_NoRedirects).open(_request(url, wire.encode(body))).close()
            return
        except HTTPError as error:
            if tries == _MOST_TRIES or error.code not in (*_MOVED, _TOO_MANY_REQUESTS):
                raise
            if error.code in _MOVED:
                url = _moved(url, error.headers.get("Location", ""))
            else:  # The jobs of a sweep fail together, and must not all try again together.
                wait = re.match(r"[0-9]*", error.headers.get("Retry-After", ""))
                time.sleep(int((wait and wait[0]) or 0) + timings.TICK * random.uniform(0.5, 1))


def _card_for_teams(text: str) -> Json:
    """Return an Adaptive Card. A Teams workflow accepts a message without one, and drops it."""
    block = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}
    card = {"type": "AdaptiveCard", "version": "1.2", "body": [block]}
    return {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}


def _request(url: str, body: bytes) -> Request:
    # Discord turns away urllib's own name.
    headers = {"Content-Type": "application/json", "User-Agent": f"safelaunch/{__version__}"}
    if login := urlsplit(url).netloc.rpartition("@")[0]:
        headers["Authorization"] = f"Basic {b64encode(unquote_to_bytes(login)).decode()}"
        url = url.replace(f"{login}@", "", 1)
    return Request(url, body, headers)


def _moved(url: str, location: str) -> str:
    old = urlsplit(url)
    new = urlsplit(urljoin(url, location))
    if new.hostname != old.hostname or new.scheme not in (old.scheme, "https"):
        raise Refusal("it redirects to another host, or away from https; give the new address")
    return new.geturl()
