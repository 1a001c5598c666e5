version: v2
modules:
  - path: proto
lint:
  use:
    - STANDARD
    - COMMENTS
  # Only the public API is read by people who don't have the code.
  ignore_only:
    COMMENTS:
      - proto/msa/node
      - proto/msa/snapshot
breaking:
  use:
    - FILE
  # All nodes run one release.
  ignore:
    - proto/msa/node
