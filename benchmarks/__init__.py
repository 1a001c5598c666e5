"""Speed, as ratios measured side by side. docs/performance.md has the figures and the method."""
