"""What every other folder uses: errors, the memory budget, the machine, sizes and threads."""
