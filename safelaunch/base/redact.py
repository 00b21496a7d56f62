"""Hide secrets, such as API keys and passwords, in text that safelaunch shows or saves.

A secret is recognised in three ways: by the name that it is assigned to (`api_key=...`), by its own
format (`hf_...`), or by its value, if `learn` has seen that in a secret variable or option.
Every report, message and piece of advice passes through `console.safe`, which calls `text`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence

HIDDEN = "(hidden)"
_SHORTEST_LEARNED = 6  # A shorter value, such as `false`, would match all sorts of text.

# All of these patterns are case-insensitive and verbose, so whitespace in them is ignored.

# Names such as `pad_token` belong to a model, and are not secrets.
_NO_MODEL_TOKEN = r"""(?<!cls_|pad_|eos_|bos_|sep_|unk_|reg_|max_|per_|end_)
    (?<!mask_|dist_|next_|stop_)
    (?<!image_|class_|start_)(?<!instance_)(?<!placeholder_|initializer_)"""
# Names such as `sort_key` refer to a field of a table, and are not secrets.
_NO_TABLE_KEY = (
    r"(?<!full|sort|text)(?<!image|label|input|cache)(?<!metric|target)(?<!monitor|dataset)"
)
# The end of a secret's name. Matching the end leaves out `tokenizer` and `max_new_tokens`.
_NAME = rf"""(?: (?:secret|passw|passphrase|credential|webhook)[\w-]{{0,30}}
    | {_NO_MODEL_TOKEN} token
    | cookie | signature | authorization | (?<![a-z])(?:auth|sig) | [_-](?:pass|pwd|pat) | ;pwd
    | (?:api|access|private|account)key | {_NO_TABLE_KEY} [_.?&-]key | (?-i:[a-z]Key) )"""
# A value that follows an opening quote, and one that has no quotes.
_QUOTED = r"""(?P<secret> (?<=') [^'\n]+ | (?<=") [^"\n]*[^"\n\\] )"""
_BARE = r"""(?P<secret> [^\s'"&,;)}\]\\(=][^\s'"&,;)}\]\\]* )"""
# A Python expression in place of a value, as in `token=get_token()`.
_IS_CODE = r"(?: lambda\b | [a-z_][\w.]*[,)(\[] | (?:None|True|False)\b )"
_SCHEME = r"(?: Bearer | Basic | (?-i:Token) ) \s"  # of an Authorization header
# What follows looks like a credential, and not like an ordinary word or a decimal number.
_NO_PROSE = r"(?= Bearer | Basic | (?-i:Token)\s | \S*[0-9] | \S{20} ) (?! [0-9]+\.[0-9] )"
# Each pattern's match ends with the group `secret`, which is the text to hide.
_PATTERNS = (
    # token = "...", "token": "...", key="..." and login("...")
    rf"""(?: {_NAME} (?:\\?['"]\]?)? \s*[=:] | \bkey= | login\( ) \s* [bfr]?\\?['"] {_QUOTED}""",
    # --token "..." and --token ...
    rf"""--?[\w.-]{{0,40}}? {_NAME} \s+ ['"] {_QUOTED}""",
    rf"""(?<![\w-]) --?[\w.-]{{0,40}}? {_NAME} [ ] (?!-) {_BARE}""",
    # token=..., token: ..., password: ... and Bearer ..., with no quotes
    rf"""{_NAME} ['"]? (?: = | :[ ]* {_NO_PROSE} | \s*=\s*(?=[0-9]) ) (?:{_SCHEME})?
        (?!{_IS_CODE}) (?! [bfr]['"] | {_SCHEME} ) {_BARE}""",
    rf"passw\w* : [ ]* (?! \w+[ ]=) {_BARE}",
    rf"(?-i:Bearer) [ ] {_NO_PROSE} {_BARE}",
    # Passwords on the command lines of curl, mysql and sshpass.
    rf"(?: curl[^|\n]*[ ]-u[ ][^:\s]+: | mysql[^|\n]*[ ]-p | sshpass[ ]+-p[ ]* ) {_BARE}",
    rf"""sshpass (?: ['"], )? [ ]+ ['"]? -p (?: ['"], )? [ ]* ['"] {_QUOTED}""",
    # A name and its value as neighbours in a list or tuple, and requests' auth=(user, password).
    rf"""['"] (?: --?[\w.-]{{0,40}}? {_NAME} | authorization | x-api-key ) ['"],
        [ ]* ['"] {_QUOTED}""",
    rf"""auth \s*=\s* \w* \( \s* [^,()\n]{{1,80}}, \s* ['"] {_QUOTED}""",
    # JSON web tokens and Google's API keys.
    r"\b (?P<secret> (?-i: eyJ[\w-]{8,} \. [\w-]{8,} \. [\w-]* | AIza[\w-]{20,} ) )",
    # A long mix of letters and digits, shortly after a secret's name.
    rf"""(?: {_NAME} | login | api.keys? ) \b [^\n]{{0,60}}? (?<![\w/.-])
        (?P<secret> (?=[a-z]*[0-9]) (?=[0-9]*[a-z]) [a-z0-9]{{12,}} ) (?![\w/])""",
    # safelaunch's own options, as they are encoded for the probe (our code inside each rank).
    r"\b submit= (?P<secret> [0-9a-f]{16,} )",
    # The user and password in a URL, and the secret paths of Slack's and Discord's webhooks.
    r"(?: :// | proxy= ) (?P<secret> [^/\s]{1,300} ) (?=@)",
    r":// (?P<secret> [^/:\s]{1,100} : (?![0-9]+/) [^@\s]{1,200} ) (?=@)",
    r"(?: hooks\.slack\.com/\w+/ | /api/webhooks/ ) (?P<secret> [\w/-]+ )",
    # Keys with a well-known prefix: Hugging Face, sk-, GitHub, GitLab, Slack and AWS.
    r"""\b (?P<secret> (?-i: hf_(?=[a-z]*[A-Z0-9]|[a-z]{20})[A-Za-z0-9]{8,}
        | (?:sk-(?=[\w-]*[A-Z]|\w{16})|gh[pousr]_|github_pat_|glpat-|xox[abp]-)[\w-]{16,}
        | A[KS]IA[A-Z0-9]{16} ) )""",
)
_known: set[str] = set()  # the secret values that `learn` has seen

Pairs = Iterable[tuple[str, str]]


def is_secret(name: str) -> bool:
    """Return whether a variable or option of this name holds a secret."""
    return bool(re.search(f"(?ix) {_NAME}$ | ^key$ | notify$", name))


def learn(pairs: Pairs) -> None:
    """Remember the secrets among these (name, value) pairs, so that `text` hides them anywhere."""
    for name, value in pairs:
        # In `--image_key pixel_values`, the value is the name of a field and not a secret.
        names_a_field = name.endswith("key") and re.fullmatch(r"[a-z_/]+", value)
        if is_secret(name) and not names_a_field:
            escaped = repr(value)[1:-1]
            forms = (*value.splitlines(), escaped)
            _known.update(line for line in forms if len(line) >= _SHORTEST_LEARNED)


def text(shown: str) -> str:
    """Return the text with every secret that can be recognised replaced by `HIDDEN`."""
    for value in sorted(_known, key=len, reverse=True):
        shown = shown.replace(value, HIDDEN)
    for pattern in _PATTERNS:
        shown = re.sub(f"(?ix){pattern}", _hide_secret, shown)
    return shown


def _hide_secret(match: re.Match[str]) -> str:
    return match[0].removesuffix(match["secret"]) + HIDDEN


def given_in(command: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yield a (name, value) pair for each word of a command line.

    A word that follows a secret option is paired with that option, and `name=value` is split. Any
    other word has an empty name.
    """
    for before, word in zip(["", *command], command):
        name, equals, value = word.partition("=")
        follows_an_option = re.fullmatch(r"-\S+|\w+\.[\w.]+", before)  # --token, or wandb.api_key
        if follows_an_option and is_secret(before) and not word.startswith("-"):
            yield before, word
        elif equals:
            yield name, value
        else:
            yield "", word


def words(command: Sequence[str]) -> list[str]:
    """Return the words of a command line with their secrets hidden.

    Calling `text` on each word is not enough: in `--token abc`, only the word before the value
    shows that it is a secret.
    """
    return [
        word.removesuffix(value) + HIDDEN if is_secret(name) else text(word)
        for word, (name, value) in zip(command, given_in(command))
    ]
