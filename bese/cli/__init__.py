"""The `bese` command."""

from collections.abc import Sequence


def main(arguments: Sequence[str] | None = None) -> None:
    # Imported here, as `bese-lm` uses bese.cli.runner and needs none of the commands.
    from bese.cli import coding, cute, data, inspect, learn
    from bese.cli.runner import make_app, run_app, version_option

    app = make_app("Learn tokenizers, encode text, and prepare shards.")
    app.callback()(version_option)
    for command in (
        learn.learn,
        coding.encode,
        coding.decode,
        inspect.info,
        inspect.roundtrip_check,
        inspect.compare,
        data.prepare,
        data.fineweb,
    ):
        app.command()(command)
    group = make_app("Build and export CUTE tokenizers, for code.")
    group.command()(cute.build)
    group.command()(cute.export)
    app.add_typer(group, name="cute")
    run_app(app, "bese", arguments)
