"""Speed and memory, measured beside the peers. See docs/performance.md."""
