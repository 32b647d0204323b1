"""`python -m ikun`."""

from ikun.cli import main

main()
