"""Meters, the straggler detector, parameter statistics, trackers and the report page."""
