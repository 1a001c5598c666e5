"""A change of model while serving.

    trial      every bank gets a twin for the new model, which follows its writes. Traffic moves either way
    retiring   each twin takes its bank's place
    done       the old model is closed

The catalog records the change. `models` keeps this gateway in step with that record, `traffic` chooses a model for
each request, and `changer` does the background work.
"""
