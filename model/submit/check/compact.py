"""Whether a compact script and a readable one are one program. Neither is run."""

import ast
import bz2
import re
from pathlib import Path

from bese.errors import BeseError
from model.submit.check.findings import Finding, verdict
from model.train.compact import COMPACT_VERSION, UNSAFE, config_and_code, self_unpacking
from model.train.identity import COMPACT_HEAD, CONFIG_LITERAL, plain_source, sources_digest

MOST_CODE_BYTES = 2**22
EDITED = "it was edited, if only in its white space. Restore it"
OTHER_STUB = f"does not unpack itself with bese's stub: {EDITED}"


def packed_code(text: bytes) -> bytes:
    """What the stub makes of its string."""
    bits = "".join(
        (f"{UNSAFE[point // 128 - 2]:07b}" if point > 127 else "") + f"{point % 128:07b}"
        for point in map(ord, text.decode())
    )
    number = int(bits[:-7], 2)
    return number.to_bytes((number.bit_length() + 7) // 8)


def unpack_script(script: bytes) -> tuple[bytes, bytes]:
    """The config and the code of a file that is, byte for byte, our stub around them."""
    head, config = re.match(COMPACT_HEAD, script), re.search(CONFIG_LITERAL, script)
    string = re.search(rb"(?m)^_='(.*)'$", script[config.end() :]) if config else None
    if head and head[1] != b"%d" % COMPACT_VERSION:
        raise BeseError(f"is of version {head[1].decode()} of the compact form. Upgrade bese")
    if script != plain_source(script):
        raise BeseError("was saved with CRLF line ends or a byte-order mark. Restore it")
    if not (head and config and string) or len(script) > MOST_CODE_BYTES:
        raise BeseError(OTHER_STUB)
    try:
        packed, reader = packed_code(string[1]), bz2.BZ2Decompressor()
        code = reader.decompress(packed, MOST_CODE_BYTES)
    except (ValueError, IndexError, OSError):
        raise BeseError("holds damaged code") from None
    if script != self_unpacking(head[2].decode(), config[0], packed):
        raise BeseError(OTHER_STUB)
    if not reader.eof or reader.unused_data:  # the stub would go on into a second stream
        raise BeseError("holds damaged code, or too much of it")
    return config[0], code


def differences(compact: Path, readable: Path) -> list[str]:
    script = compact.read_bytes()
    try:
        config, code = unpack_script(script)
    except BeseError as error:
        return [f"{compact.name} {error}"]
    if not readable.is_file():
        return [f"{readable.name} is missing"]
    source = plain_source(readable.read_bytes()[:MOST_CODE_BYTES])
    if sources_digest(source) != sources_digest(script):
        return [f"{readable.name} is not the script that {compact.name} was made from: {EDITED}"]
    try:
        own_config, own_code = config_and_code(source)
        same = code == own_code or ast.dump(ast.parse(code)) == ast.dump(ast.parse(own_code))
    except (BeseError, SyntaxError, ValueError, RecursionError, MemoryError):
        return [f"{compact.name} or {readable.name} cannot be read as a script by this Python"]
    unlike = ["config"] * (config != own_config) + ["code"] * (not same)
    return [f"{compact.name} and {readable.name} differ in their {part}" for part in unlike]


def one_program(compact: Path, readable: Path) -> Finding:
    sound = f"{compact.name} unpacks to the code of {readable.name}, and has its config"
    return verdict(differences(compact, readable), sound)
