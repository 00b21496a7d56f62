"""Hiding secrets: by the name that they are given to, by their own shape, and by their value.

Every report, message and piece of advice passes through `safe`, and so through `text`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

HIDDEN = "(hidden)"
_SHORTEST = 6  # A shorter value, such as `false`, would match all sorts of text.

# These are a model's tokens and a table's keys.
_NO_MODELS = r"""(?<!cls_|pad_|eos_|bos_|sep_|unk_|reg_|max_|per_|end_)(?<!mask_|dist_|next_|stop_)
    (?<!image_|class_|start_)(?<!instance_)(?<!placeholder_|initializer_)"""
_NO_TABLES = (
    r"(?<!full|sort|text)(?<!image|label|input|cache)(?<!metric|target)(?<!monitor|dataset)"
)
# How a secret's name ends. `tokenizer` and `max_new_tokens` do not end so.
_NAME = rf"""(?: (?:secret|passw|passphrase|credential|webhook)[\w-]{{0,30}} | {_NO_MODELS} token
    | cookie | signature | authorization | (?<![a-z])(?:auth|sig) | [_-](?:pass|pwd|pat) | ;pwd
    | (?:api|access|private|account)key | {_NO_TABLES} [_.?&-]key | (?-i:[a-z]Key) )"""
_QUOTED = r"""(?P<secret> (?<=') [^'\n]+ | (?<=") [^"\n]*[^"\n\\] )"""
_BARE = r"""(?P<secret> [^\s'"&,;)}\]\\(=][^\s'"&,;)}\]\\]* )"""
_IS_CODE = r"(?: lambda\b | [a-z_][\w.]*[,)(\[] | (?:None|True|False)\b )"
_SCHEME = r"(?: Bearer | Basic | (?-i:Token) ) \s"  # of an Authorization header
_NO_PROSE = r"(?= Bearer | Basic | (?-i:Token)\s | \S*[0-9] | \S{20} ) (?! [0-9]+\.[0-9] )"
# Each ends in the text to hide.
_PATTERNS = (
    rf"""(?: {_NAME} (?:\\?['"]\]?)? \s*[=:] | \bkey= | login\( ) \s* [bfr]?\\?['"] {_QUOTED}""",
    rf"""--?[\w.-]{{0,40}}? {_NAME} \s+ ['"] {_QUOTED}""",
    rf"""(?<![\w-]) --?[\w.-]{{0,40}}? {_NAME} [ ] (?!-) {_BARE}""",
    rf"""{_NAME} ['"]? (?: = | :[ ]* {_NO_PROSE} | \s*=\s*(?=[0-9]) ) (?:{_SCHEME})?
        (?!{_IS_CODE}) (?! [bfr]['"] | {_SCHEME} ) {_BARE}""",
    rf"passw\w* : [ ]* (?! \w+[ ]=) {_BARE}",
    rf"(?-i:Bearer) [ ] {_NO_PROSE} {_BARE}",
    rf"(?: curl[^|\n]*[ ]-u[ ][^:\s]+: | mysql[^|\n]*[ ]-p | sshpass[ ]+-p[ ]* ) {_BARE}",
    rf"""sshpass (?: ['"], )? [ ]+ ['"]? -p (?: ['"], )? [ ]* ['"] {_QUOTED}""",
    # A name and its value as neighbours in a list or tuple, and requests' auth=(user, password).
    rf"""['"] (?: --?[\w.-]{{0,40}}? {_NAME} | authorization | x-api-key ) ['"],
        [ ]* ['"] {_QUOTED}""",
    rf"""auth \s*=\s* \w* \( \s* [^,()\n]{{1,80}}, \s* ['"] {_QUOTED}""",
    r"\b (?P<secret> (?-i: eyJ[\w-]{8,} \. [\w-]{8,} \. [\w-]* | AIza[\w-]{20,} ) )",
    # What looks like a key, not far behind a secret's name.
    rf"""(?: {_NAME} | login | api.keys? ) \b [^\n]{{0,60}}? (?<![\w/.-])
        (?P<secret> (?=[a-z]*[0-9]) (?=[0-9]*[a-z]) [a-z0-9]{{12,}} ) (?![\w/])""",
    r"\b submit= (?P<secret> [0-9a-f]{16,} )",  # The probe's copy of our options.
    r"(?: :// | proxy= ) (?P<secret> [^/\s]{1,300} ) (?=@)",
    r":// (?P<secret> [^/:\s]{1,100} : (?![0-9]+/) [^@\s]{1,200} ) (?=@)",
    r"(?: hooks\.slack\.com/\w+/ | /api/webhooks/ ) (?P<secret> [\w/-]+ )",
    r"""\b (?P<secret> (?-i: hf_(?=[a-z]*[A-Z0-9]|[a-z]{20})[A-Za-z0-9]{8,}
        | (?:sk-(?=[\w-]*[A-Z]|\w{16})|gh[pousr]_|github_pat_|glpat-|xox[abp]-)[\w-]{16,}
        | A[KS]IA[A-Z0-9]{16} ) )""",
)
_known: set[str] = set()

Pairs = Iterable[tuple[str, str]]


def is_secret(name: str) -> bool:
    return bool(re.search(f"(?ix) {_NAME}$ | ^key$ | notify$", name))


def learn(pairs: Pairs) -> None:
    """The values of secret variables and options are hidden wherever they turn up from now on."""
    for name, value in pairs:
        names_a_field = name.endswith("key") and re.fullmatch(r"[a-z_/]+", value)  # --image_key
        if is_secret(name) and not names_a_field:
            forms = (*value.splitlines(), repr(value)[1:-1])
            _known.update(line for line in forms if len(line) >= _SHORTEST)


def text(shown: str) -> str:
    for value in sorted(_known, key=len, reverse=True):
        shown = shown.replace(value, HIDDEN)
    for pattern in _PATTERNS:
        shown = re.sub(f"(?ix){pattern}", lambda m: m[0].removesuffix(m["secret"]) + HIDDEN, shown)
    return shown


def given_in(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """For each word: the option that it gives a value to, if any, and that value."""
    for before, word in zip(["", *command], command):
        name, equals, value = word.partition("=")
        if (
            re.fullmatch(r"-\S+|\w+\.[\w.]+", before)
            and is_secret(before)
            and not word.startswith("-")
        ):
            yield before, word
        else:
            yield (name, value) if equals else ("", word)


def words(command: Sequence[str]) -> list[str]:
    """A value may be a word of its own, in which nothing shows that it is a secret."""
    return [
        word.removesuffix(value) + HIDDEN if is_secret(name) else text(word)
        for word, (name, value) in zip(command, given_in(command))
    ]
