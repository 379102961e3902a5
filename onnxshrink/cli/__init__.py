"""The command line. Heavy imports wait until a command runs."""

import io
import signal
import sys

import typer

import onnxshrink
from onnxshrink.cli.commands import compare, distill, inspect, list_passes, optimize
from onnxshrink.utils.errors import InputError

EXIT_BAD_INPUT = 2
_OUT_OF_MEMORY = "The model or its inputs do not fit in memory. Use smaller inputs or more memory."

app = typer.Typer(
    help=onnxshrink.__doc__,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(optimize)
app.command()(distill)
app.command()(inspect)
app.command()(compare)
app.command("passes")(list_passes)


def main() -> None:
    # Like Ctrl-C, a polite kill unwinds, so that no scratch file stays behind.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # A pipe's encoding may not hold every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="onnxshrink")
    except (InputError, MemoryError) as error:
        from onnxshrink.report import terminal

        terminal.show_error(str(error) if isinstance(error, InputError) else _OUT_OF_MEMORY)
        sys.exit(EXIT_BAD_INPUT)
