"""`python -m hidekit`."""

from hidekit.cli.commands import main

main()
