apiVersion: v2
name: msa-server
description: A serving cluster for Memory Sparse Attention
type: application
version: 0.1.0
appVersion: 0.1.0
# For the sleep before a gateway drains.
kubeVersion: ">=1.30.0-0"
