"""`python -m tercel`"""

from tercel.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
