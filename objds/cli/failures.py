"""Errors and warnings in words, without a traceback."""

import warnings
from typing import Any

import click

from objds.cli.output import say
from objds.errors import ObjdsError

FAILED, INTERRUPTED = 1, 130


class PlainErrors(click.Group):
    """A group whose commands report mistakes and faults in words, and exit non-zero."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = _show_warning
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # As in `objds log ... | head`, which click ends quietly.
        except (ObjdsError, OSError) as error:
            for line in f"Error: {error}".replace("\n", "\n  ").split("\n"):
                say(line, error=True)
            ctx.exit(FAILED)
        except KeyboardInterrupt:
            say("Interrupted.", error=True)
            ctx.exit(INTERRUPTED)


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"Warning: {message}", error=True)
