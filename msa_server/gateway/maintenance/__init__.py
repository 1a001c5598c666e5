"""Background work on whole banks: purging, moving, reindexing and warming caches."""
