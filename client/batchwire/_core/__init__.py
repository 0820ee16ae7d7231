"""What every other folder uses: checks, ranks, frame types, the meter and the lazy torch import."""
