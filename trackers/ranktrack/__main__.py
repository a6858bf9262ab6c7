"""`python -m ranktrack`."""

from ranktrack._cli import main

if __name__ == "__main__":
    main()
