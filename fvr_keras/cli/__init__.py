"""The `fvr` command. Keras is imported only when a command needs it."""

from collections.abc import Callable

import tyro

from fvr_keras.cli import run_commands, train_commands
from fvr_keras.cli.environment import configure_process


def main(arguments: list[str] | None = None) -> None:
    commands: list[Callable[..., None]] = [
        train_commands.train,
        train_commands.compare,
        train_commands.tune,
        run_commands.evaluate,
        run_commands.predict,
        run_commands.review,
        run_commands.explain,
        run_commands.analyze,
        run_commands.export,
    ]
    with configure_process():
        tyro.extras.subcommand_cli_from_dict(
            {command.__name__: command for command in commands},
            prog="fvr",
            description="Feature Variance Regularization for Keras.",
            args=arguments,
            config=(tyro.conf.OmitArgPrefixes, tyro.conf.DisallowNone),
        )
