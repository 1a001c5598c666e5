"""The public calls: a small class for each group of them."""
