"""The product at MSA-4B's shape on one GPU, against that card's limits. Run `python -m benchmarks.device`.

Without a GPU every part runs small on the stand-in device, which gives counts of waits and uploads but no speeds.
"""
