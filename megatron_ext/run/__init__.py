"""The parts that all commands share: the session, the run's folder, and the record of what was trained."""
