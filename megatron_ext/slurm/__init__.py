"""Job scripts, submission and rank discovery."""
