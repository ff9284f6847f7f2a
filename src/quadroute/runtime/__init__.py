"""What every part shares: kernel threads, devices, atomic output, progress and errors."""
