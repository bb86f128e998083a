"""`bese cute build` and `bese cute export`."""

import sys
from typing import Annotated

from typer import Option

from bese import cute
from bese.api import shipped_names
from bese.cli.shared import Field, TokenizerName, Workers, counted, printable
from bese.cute import Config
from bese.text_files import read_json_object

Output = Annotated[str, Option("--output", "--out", metavar="DIR", help="The folder to write.")]


def build(
    corpus: Annotated[list[str], Option(metavar="INPUT...", help="Folders, files or globs.")],
    output: Output,
    vocab_size: Annotated[int, Option(metavar="N", help="Tokens in all.")] = Config.vocab_size,
    anchor_budget: Annotated[
        int | None, Option(metavar="N", help="The most anchors. By default, one token in 32.")
    ] = None,
    min_merges: Annotated[
        int, Option(metavar="N", help="Room that must be left for merges.")
    ] = Config.min_merges,
    special_token: Annotated[
        list[str] | None, Option(metavar="<|NAME|>", help="One more special token. May repeat.")
    ] = None,
    longest_anchor: Annotated[int, Option(metavar="BYTES")] = Config.longest_anchor,
    longest_token: Annotated[
        int, Option(metavar="BYTES", help="The most that a merge may make.")
    ] = Config.longest_token,
    part_weight: Annotated[
        float, Option(metavar="X", help="What a part of an identifier counts for.")
    ] = Config.part_weight,
    join_anchors: Annotated[
        bool | None, Option(help="Let a token hold several anchors. By default, with no baseline.")
    ] = None,
    baseline: Annotated[
        str | None,
        Option(
            metavar="cl100k|none", help="What savings are against. By default cl100k, if found."
        ),
    ] = None,
    licence: Annotated[
        list[str] | None,
        Option(
            "--licence",
            "--license",
            metavar="SPDX|permissive",
            help="Keep only files under this licence. May repeat.",
        ),
    ] = None,
    field: Field = None,
    max_file_bytes: Annotated[
        int, Option(metavar="N", help="Larger files are skipped.")
    ] = Config.max_file_bytes,
    sample_bytes: Annotated[
        int, Option(metavar="N", help="A larger corpus is learned from a sample of this size.")
    ] = Config.sample_bytes,
    seed: Annotated[int, Option(metavar="N", help="It draws the sample.")] = Config.seed,
    workers: Workers = None,
    save_corpus: Annotated[
        str | None, Option(metavar="DIR", help="A new folder for the kept texts, to train on.")
    ] = None,
) -> None:
    """Learn a CUTE tokenizer from source files."""
    from bese.cute.folder import MANIFEST
    from bese.cute.pipeline import describe_skips, output_folder

    config = Config(
        vocab_size=vocab_size,
        anchor_budget=anchor_budget,
        min_merges=min_merges,
        special_tokens=tuple(special_token or ()),
        longest_anchor=longest_anchor,
        longest_token=longest_token,
        part_weight=part_weight,
        join_anchors=join_anchors,
        baseline=baseline,
        licences=tuple(name.strip() for names in licence or () for name in names.split(",")),
        field=field,
        max_file_bytes=max_file_bytes,
        sample_bytes=sample_bytes,
        seed=seed,
        workers=workers,
    )
    cute.build(corpus, output, config, save_corpus=save_corpus, progress=True)
    manifest = read_json_object(output_folder(output) / MANIFEST)
    kept, made = manifest["corpus"], manifest["vocabulary"]
    lines = [f"Kept {counted(kept['files'], 'file')}, {counted(kept['bytes'], 'byte')}."]
    if kept["skipped"]:
        lines.append(f"Skipped: {describe_skips(kept['skipped'])}.")
    if kept["sample_files"] < kept["files"]:
        lines.append(f"Learned from a sample of {counted(kept['sample_bytes'], 'byte')}.")
    if made["tokens"] < vocab_size:
        lines.append(f"The text repeats too few pairs for {vocab_size:,} tokens.")
    lines.append(
        f"Wrote {printable(output)}: {counted(made['tokens'], 'token')}, with "
        f"{counted(made['anchors'], 'anchor')} (baseline: {manifest['baseline']}) and "
        f"{counted(made['merges'], 'merge')}."
    )
    if output in shipped_names():
        lines.append(f"Load it as ./{output}, since {output} names a shipped tokenizer.")
    print("\n".join(lines), file=sys.stderr)


def export(output: Output, tokenizer: TokenizerName = "cute") -> None:
    """Write a folder that transformers.AutoTokenizer loads."""
    cute.export(tokenizer, output)
    print(f"Wrote {printable(output)}.", file=sys.stderr)
