"""How long OpenMP's threads wait for work before they sleep. It is read once, when torch is imported."""

# The gateway, other nodes and often the client share the cores, so a thread with nothing to do must soon leave its
# core to them. It still spins long enough to bridge the gap between two operations of one forward pass.
BRIEF_SPINNING = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "1"}
