"""Where the conformance suite's tensors live."""

import numpy as np

from tests.harness import Daemon


def map_tensors(function, tree, is_tensor):
    """Apply a function to each distinct tensor of a tree."""
    done = {}

    def visit(node):
        if isinstance(node, dict):
            return {key: visit(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return type(node)(map(visit, node))
        if is_tensor(node) and id(node) not in done:
            done[id(node)] = function(node)
        return done.get(id(node), node)

    return visit(tree)


class Host:
    device = None
    daemon = Daemon

    @property
    def landing(self):
        return {"device": self.device}

    def transports(self, name):
        return [name]

    def place(self, tree):
        """A copy of a NumPy tree in this medium."""
        return map_tensors(self.upload, tree, lambda node: isinstance(node, np.ndarray))

    def fetch(self, tree):
        """A NumPy copy of a tree in this medium."""
        return map_tensors(self.download, tree, lambda node: hasattr(node, "shape"))

    def upload(self, array):
        return array.copy()

    def download(self, tensor):
        assert type(tensor) is np.ndarray
        return tensor.copy()

    def write(self, tensor, array):
        tensor[...] = array
