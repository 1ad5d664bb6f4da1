"""The subcommands of `pytest-alma`. Each module has `HELP`, `add_arguments(parser)` and `run(arguments)`."""
