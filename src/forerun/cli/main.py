"""The `forerun` command: picks a subcommand, and turns its failures into one line."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import typer

from forerun.cli import console
from forerun.errors import ForerunError

# Each is a module of this package with a `command` function or a typer `app`. The summaries are
# here so that a run imports only its own module.
COMMANDS = {
    "generate": "Answer one prompt.",
    "chat": "Talk with a model in the terminal.",
    "serve": "Serve a chat page, and OpenAI's and Anthropic's APIs.",
    "batch": "Answer every record of a file.",
    "list": "List the models on this machine.",
    "pull": "Download a model and its draft, for use offline.",
    "rm": "Remove a model from this machine.",
    "cache": "Show or clear what is kept on disk.",
    "bench": "Time speculative against plain decoding.",
    "verify": "Check that drafting leaves a model's output unchanged.",
    "theory": "Work out what speculation can gain.",
    "simulate": "Run the acceptance rule on synthetic distributions.",
    "train": "Distil a draft model, or train Medusa heads.",
}

# As a shell reports a process that SIGINT or SIGPIPE ended.
INTERRUPTED = 130
PIPE_CLOSED = 141


def run(args: Sequence[str]) -> int:
    """Run a command line and return its exit status."""
    try:
        with console.notices():
            _dispatch(args)
        console.flush()
    except typer.Exit as stop:
        return stop.exit_code
    except typer.TyperException as error:
        _report_usage(error, args)
        return error.exit_code
    except (KeyboardInterrupt, typer.Abort):
        return INTERRUPTED
    except BrokenPipeError:
        return PIPE_CLOSED
    except (ForerunError, OSError) as error:
        console.error(str(error))
        return 1
    except MemoryError:
        console.error("out of memory; try a smaller --dtype or --context, or a smaller model")
        return 1
    return 0


def _dispatch(args: Sequence[str]) -> None:
    if not args or args[0] in ("-h", "--help"):
        console.write(_overview())
        return
    if args[0] == "--version":
        from importlib.metadata import version  # slow to import

        console.write(f"forerun {version('forerun')}\n")
        return
    if args[0] not in COMMANDS:
        console.error(f"{args[0]!r} is not a command; start with one of {', '.join(COMMANDS)}")
        raise typer.Exit(2)
    root = root_with(args[0])
    with root.make_context("forerun", list(args)) as context:
        root.invoke(context)


def root_with(name: str) -> Any:
    """The click group `forerun`, with only this command in it."""
    module = import_module(f"forerun.cli.{name}")
    root = typer.Typer(
        callback=lambda: None,  # keeps a lone command a subcommand
        add_completion=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
    )
    if hasattr(module, "command"):
        root.command(name)(module.command)
    else:
        root.add_typer(module.app, name=name)
    return typer.main.get_command(root)


def _overview() -> str:
    commands = "".join(f"  {name:10}{summary}\n" for name, summary in COMMANDS.items())
    return (
        "Usage: forerun COMMAND [ARGS]...\n\n"
        "  Speculative decoding: the same answers from open language models, sooner.\n\n"
        f"Commands:\n{commands}\n"
        "`forerun COMMAND --help` lists a command's flags, and `forerun --version` the version.\n"
    )


def _report_usage(error: typer.TyperException, args: Sequence[str]) -> None:
    message = error.format_message()
    if message.startswith("Usage:"):  # a group called with no arguments answers with its help
        console.note(message)
        return
    context = getattr(error, "ctx", None)
    command = context.command_path if context else f"forerun {args[0]}"
    console.error(f"{message.rstrip('.')}; see `{command} --help`")
