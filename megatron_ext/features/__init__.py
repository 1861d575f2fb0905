"""The sources of the target's hidden states: computed live (online), or read from a cache (offline)."""
