"""`python -m quadroute`, which is also how torchrun starts it."""

from quadroute.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
