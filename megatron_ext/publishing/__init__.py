"""Publishes a run's draft: its folder, its model card and launch commands, and the upload to the hub."""
