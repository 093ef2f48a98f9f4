"""`python -m hidekit`."""

from hidekit.cli import main

main()
