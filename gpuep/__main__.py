"""`python -m gpuep` is the gpuep command."""

from gpuep.cli import main

main()
