"""Whether a script is our own code, so that a test of our code is a test of it."""

import hashlib
import re

from model.config import Config
from model.submit.script import build_script

# `code_digest` of the script that each release generates.
RELEASED_CODE = {
    "c5f53eef63459655462dc0f0e9734a269c83553988dfe57448d7a954ee86b65e",  # 0.1.0
}
# Each matches plain literals and nothing else, so that no code can hide in what is left out.
CONFIG = re.compile(rb'\nCONFIG = """(?:[^"\\]|\\.|"(?!""))*+"""\n', re.DOTALL)
LITERALS = rb"""(?:    b(?:'(?:[^'\\\r\n]|\\.)*+'|"(?:[^"\\\r\n]|\\.)*+")\n)*+"""
PLAIN = rb"TOKENIZER = \(\n%s\)" % LITERALS
PACKED = rb"import base64\n\nTOKENIZER = lzma\.decompress\(base64\.b85decode\(\n%s\)\)" % LITERALS
TOKENIZER = re.compile(rb"\n(?:%s|%s)\n" % (PLAIN, PACKED))


def code_digest(script: bytes) -> str | None:
    """Of the text before, between and after the config and the tokenizer."""
    config = CONFIG.search(script)
    tokenizer = TOKENIZER.search(script, config.end()) if config else None
    if not (config and tokenizer):
        return None
    between = script[config.end() : tokenizer.start()]
    parts = script[: config.start()], between, script[tokenizer.end() :]
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def is_our_code(script: bytes) -> bool:
    digest = code_digest(script)
    known = {*RELEASED_CODE, code_digest(build_script(Config(), b""))}
    return digest is not None and digest in known
