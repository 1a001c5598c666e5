"""Runs a function when a module has been imported. It imports nothing heavy, so any process can start with it."""

import importlib.util
import sys


def after_import(name, callback):
    """Calls `callback(module)` at once if the module is loaded, and otherwise as soon as it is."""
    if name in sys.modules:
        callback(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, callback))


class _Finder:
    def __init__(self, name, callback):
        self._name = name
        self._callback = callback
        self._searching = False

    def find_spec(self, name, path, target=None):
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec:
            execute = spec.loader.exec_module

            def execute_and_call(module):
                execute(module)
                self._callback(module)

            spec.loader.exec_module = execute_and_call
        return spec
