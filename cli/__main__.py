"""Makes ``python -m kvgauge.cli`` run the ``kvgauge`` command."""

from . import main

main(prog_name="kvgauge")
