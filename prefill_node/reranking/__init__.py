"""A second look at the passages that routing found."""
