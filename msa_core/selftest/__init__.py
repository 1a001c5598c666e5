"""Random inputs on which tests and `msa doctor` hold the kernels to their oracles."""
