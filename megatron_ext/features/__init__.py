"""Where the target's hidden states come from: computed live (online), or read from a cache (offline)."""
