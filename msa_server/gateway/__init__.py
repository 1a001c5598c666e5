"""The gateway owns text and the catalog, and leaves tensors to the nodes.

`app` builds everything. Each folder imports only those below it:

    api/                      the public calls
    changing/                 a change of model, and which of the two answers a request
    serving                   the parts below, built for one model
    maintenance/ snapshots/   purging, moving, reindexing and warming; saving and restoring
    answering/                a question's way, from a view of its bank to its events
    indexing/                 a document's way, from the catalog's log to the shards
    access/                   keys, rates, usage and admission
    banks/                    what answering and indexing both need to know of banks
    nodes/                    membership, and calls to nodes that survive a failure
    catalog/                  the database
    text/                     tokenising, templates and streaming text

Any gateway may do any of the background work, and all that this needs is in the catalog.
"""
