"""The compact script: the readable one's config as it is, and its code shrunk and compressed.

The compressed code is written seven bits to a byte, so the file is valid UTF-8. Seven bits that a
string, git or a terminal would mistake share a character of two bytes with the next seven.
"""

import bz2
import re

from bese.errors import BeseError
from model.config import Config
from model.train.identity import COMPACT_TITLE, CONFIG_LITERAL, plain_source, sources_digest
from model.train.shrink import shrink

COMPACT_VERSION = 1
ONLY_PREPARED = "  # its shards have a manifest"  # after the digest of such a tokenizer
UNSAFE = b"\0\n\f\r\x0e\x1a\x1b'\\"
# Triton and tracebacks read a function's source from its file, so the code is given one.
STUB = """\
import atexit,bz2,tempfile
_='%s'
_=''.join(format(%a[ord(c)//128-2],'07b')*(c>'\\x7f')+f'{ord(c)%%128:07b}'for c in _)
_=bz2.decompress(int(_[:-7],2).to_bytes(%d))
_code=tempfile.NamedTemporaryFile(suffix='.py');atexit.register(_code.close)
_code.write(_);_code.flush();exec(compile(_,_code.name,'exec'))
"""


def seven_bit_text(packed: bytes) -> str:
    """Zeros fill the first seven bits, and a last seven are added that need no partner."""
    bits = format(int.from_bytes(packed) << 7 | 1, "b")
    bits = "0" * (-len(bits) % 7) + bits
    groups = (int(bits[start : start + 7], 2) for start in range(0, len(bits), 7))
    return "".join(
        chr((UNSAFE.index(group) + 2) * 128 + next(groups) if group in UNSAFE else group)
        for group in groups
    )


def self_unpacking(digest: str, config: bytes, packed: bytes) -> bytes:
    stub = STUB % (seven_bit_text(packed), UNSAFE, len(packed))
    return f"{COMPACT_TITLE}{COMPACT_VERSION} of {digest}".encode() + config + stub.encode()


def config_and_code(readable: bytes) -> tuple[bytes, bytes]:
    """What a compact script holds of it. Being compact already, it has no use for this module."""
    source = plain_source(readable)
    if not (config := re.search(CONFIG_LITERAL, source)):
        raise BeseError("the script has no CONFIG in triple quotes, so it cannot be made compact.")
    code, unused = source.replace(config[0], b"\n", 1), ["script_forms"]
    if f'"{ONLY_PREPARED}\n'.encode() in code:
        code = code.replace(b"\nSURVEYS = True\n", b"\nSURVEYS = False\n")
        unused.append("survey_folder")
    return config[0], shrink(code, *unused)


def make_compact(readable: bytes) -> bytes:
    config, code = config_and_code(readable)
    return self_unpacking(sources_digest(plain_source(readable)), config, bz2.compress(code))


def script_forms(source: bytes, config: Config) -> tuple[bytes, bytes]:
    """The script whose bytes count, and the readable one if that is another."""
    if config.export.compact_script:
        return make_compact(source), plain_source(source)
    return source, b""
