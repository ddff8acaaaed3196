from . import main

main(prog_name="kvgauge")
