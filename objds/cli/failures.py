"""Errors and warnings in words, without a traceback."""

import warnings
from typing import Any

import click

from objds.cli.output import say
from objds.errors import ObjdsError

FAILED, INTERRUPTED = 1, 130


class PlainErrors(click.Group):
    """A group whose commands report mistakes and faults in words, and exit non-zero."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The program's entry point. The process is ours, so its warning settings change once, before any thread."""
        show_warnings_plainly()
        return super().__call__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        try:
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


def show_warnings_plainly() -> None:
    warnings.showwarning = _show_warning


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    say(f"Warning: {message}", error=True)
