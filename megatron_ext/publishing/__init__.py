"""What leaves a run: a draft's folder, its card and launch lines, and the push to the hub."""
