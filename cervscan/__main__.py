"""`python -m cervscan`, which is also how `torchrun` starts it."""

from cervscan.cli.main import main

if __name__ == "__main__":
    main()
