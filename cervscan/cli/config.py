"""`--config FILE.toml`: default values for the commands' options."""

import tomllib
from pathlib import Path

import click


def load_config(context: click.Context, parameter: click.Parameter, path: Path | None) -> None:
    """Take each table of the file as the defaults of the command that it is named after."""
    if path is None:
        return
    try:
        tables = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise click.BadParameter(f"{path}: {error}. Give a TOML file in UTF-8.") from error
    assert isinstance(context.command, click.Group)
    context.default_map = {}
    for name, values in tables.items():
        if not (command := context.command.commands.get(name.lower())) or not isinstance(
            values, dict
        ):
            raise click.BadParameter(
                f"{path}: {name!r} is no command. Put each option under a heading such as [detect]."
            )
        options = (option for option in command.params if isinstance(option, click.Option))
        by_flag = {flag.lstrip("-"): option for option in options for flag in option.opts}
        defaults = context.default_map[name.lower()] = {}
        for key, value in values.items():
            if not (option := by_flag.get(key.lower().replace("_", "-"))):
                raise click.BadParameter(
                    f"{path}: `cervscan {name}` has no option --{key}. Correct or remove it."
                )
            # As text, a value is checked exactly as on the command line.
            texts = list(map(str, value if isinstance(value, list) else [value]))
            defaults[str(option.name)] = texts if option.multiple else ",".join(texts)
