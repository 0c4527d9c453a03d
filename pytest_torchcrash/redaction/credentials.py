"""Tokens, keys and passwords: known by their shape, their name or their randomness."""

import re
from collections.abc import Iterator

from pytest_torchcrash.redaction import assignments, commands, literals, random_strings
from pytest_torchcrash.redaction.spans import START, Category, Span, matching

_ISSUED = (
    r"(?:hf|api_org)_[A-Za-z0-9]{20,}",  # Hugging Face
    r"gh[pousr]_[A-Za-z0-9]{20,}|github_pat_\w{20,}",
    r"gl(?:pat|rt|dt)-[\w-]{16,}",  # GitLab
    r"(?:AKIA|ASIA)[A-Z0-9]{16}",  # AWS
    r"AIza[\w-]{30,}|ya29\.[\w.-]{20,}",  # Google
    r"sk-(?=[\w-]{0,40}[A-Z0-9])[\w-]{20,}|[sr]k_(?:live|test)_\w{16,}",
    r"xox[a-z]-[\w-]{10,}",  # Slack
    r"wandb_v1_\w{20,}|nvapi-[\w-]{20,}|dapi[0-9a-f]{32}|pypi-AgE[\w-]{20,}|npm_[A-Za-z0-9]{30,}",
    r"eyJ[\w-]{10,}(?:\.[\w-]+){0,4}",  # a JSON web token, or JSON in base 64
)
_SHAPES = (
    re.compile(rf"(?=[AadeghnprswxyA]){START}({'|'.join(_ISSUED)})"),
    re.compile(r"(?:Bearer|bearer) {1,4}(?=[\w.~+/-]{0,64}\d|[\w.~+/-]{20})([\w.~+/-]{8,}=*)"),
    re.compile(
        r"(?:uthorization|UTHORIZATION)\W{1,8}(?:b['\"])?"
        r"(?i:basic|token|bearer|api-?key|key|negotiate|ntlm|oauth|bot|ssws|aws|sharedkey) {1,4}"
        r"(?![a-z]{1,12} )([\w.~+/:-]{4,}=*)"
    ),
    re.compile(r"hooks\.slack\.com/\w{1,16}/([\w/]{16,})"),
    re.compile(r"/api/webhooks/([\w/-]{16,})"),
    re.compile(r"login[ =](?:--\w{1,16} )?((?:local-)?[0-9a-f]{40})\b"),  # wandb's
    re.compile(r"login \S{1,64}\s{1,8}password (\S+)"),  # in a .netrc
    re.compile(  # in a signed URL
        r"[?&;~](?i:sig|hmac|(?:[\w-]{1,24}[_-])?signature|x-(?:amz|goog)-credential)"
        r"=([\w%+/=~.-]{8,})"
    ),
    re.compile(r"[?&]code=([\w%+/=~.-]{16,})"),  # OAuth's, or an Azure function's
    re.compile(r", ?(?:Signature|response)=\"?([\w%+/=-]{16,})"),  # in an Authorization header
    re.compile(r":([^\s:]{1,128})@(?:tcp|unix)\("),  # Go's form of a database's address
    re.compile(r"(?:sqlplus |:thin:)\w{1,64}/([^\s@]{1,128})@"),  # Oracle's
)
# Up to the last "@": people leave one unescaped in a password.
_IN_URL = (
    re.compile(r"://(?!git@)([^\s/'\"<>{}]{1,512})@"),
    re.compile(r"://([\w.-]{1,64}:(?!\d{1,5}/)[^\s@'\"<>{}]{1,256})@"),
    re.compile(r"curl [^\n]{0,200}?(?:-u|--user) ['\"]?([\w.@-]{1,64}:[^\s'\"<$]+)"),
)
_PRIVATE_KEY = re.compile(r"PRIVATE KEY(?: BLOCK)?-----((?:(?!-----).){0,16384})(-----END)?", re.S)
_KEY_LINE = re.compile(r"\\[nr]|\[rank\d+\]|([A-Za-z0-9+/=]{4,})")
_WHOLE_KEY_LINE = 40


def find(text: str, is_code: bool) -> Iterator[Span]:
    """In code, what stands without quotes is an expression and no secret."""
    yield from _private_keys(text)
    yield from matching(_IN_URL, text, Category.URL_CREDENTIALS)
    yield from matching(_SHAPES, text, Category.SECRET)
    yield from assignments.find(text, is_code)
    yield from commands.find(text)
    yield from random_strings.find(text)
    if is_code:
        yield from literals.find(text)


def _private_keys(text: str) -> Iterator[Span]:
    """Line by line, so that a script keeps its quotes and its line numbers."""
    for block in _PRIVATE_KEY.finditer(text):
        if "END" in text[max(0, block.start() - 16) : block.start()]:
            continue
        for line in _KEY_LINE.finditer(text, *block.span(1)):
            if line[1] and (block[2] or len(line[1]) >= _WHOLE_KEY_LINE):
                yield Span(*line.span(1), Category.KEY)
