"""The `mlx-moe` command."""

import pkgutil
from collections.abc import Sequence

import mlx_moe
from moe_core.commands import COMMAND_SUMMARIES, create_parser, report_errors

# Resolved by name, since mlx-lm takes seconds to import.
_COMMANDS = {
    "generate": "mlx_moe.lm.commands:generate",
    "chat": "mlx_moe.lm.commands:chat",
    "serve": "mlx_moe.lm.commands:serve",
    "convert": "mlx_moe.lm.commands:convert",
    "verify": "mlx_moe.lm.commands:verify",
    "bench": "mlx_moe.bench:main",
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = create_parser("mlx-moe", mlx_moe.__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name in _COMMANDS:
        # Each command has its own parser, which also handles --help.
        commands.add_parser(name, help=COMMAND_SUMMARIES[name], add_help=False)
    args, options = parser.parse_known_args(argv)
    with report_errors("mlx_moe"):
        pkgutil.resolve_name(_COMMANDS[args.command])(options)
