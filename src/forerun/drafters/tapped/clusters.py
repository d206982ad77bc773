"""An output layer that first picks some clusters of tokens, and then scores only those."""

from collections.abc import Sequence

import numpy as np

from forerun._kernels import Dtype, Matrix, allocate, packed_bytes
from forerun.arrays import Floats, Ids
from forerun.backends.native.matrix import multiply
from forerun.checkpoint.weights import Tensor
from forerun.drafters.tapped.shortlist import Scores, Shortlist


class ClusteredLayer:
    def __init__(
        self, centroids: Matrix, top_k: int, table: Tensor, ordering: Ids, dtype: str
    ) -> None:
        """`ordering` lists the tokens of each cluster in turn."""
        self._centroids = centroids
        self._top_k = top_k
        self._tokens = ordering.reshape(centroids.outputs, -1)
        shape = Dtype[dtype], self._tokens.shape[1], centroids.inputs
        memory = allocate(centroids.outputs * packed_bytes(*shape))
        self._clusters = [Matrix(part, *shape) for part in np.split(memory, centroids.outputs)]
        stored = table.read_rows(0, len(ordering), np.empty(table.nbytes, np.uint8))
        rows = stored.reshape(len(ordering), -1)
        for cluster, tokens in zip(self._clusters, self._tokens, strict=True):
            cluster.fill(rows[tokens].ravel(), Dtype[table.dtype], 0, 1)
        self.nbytes = len(memory)
        self.step_bytes = centroids.nbytes + top_k * packed_bytes(*shape)

    def scores(self, states: Floats, shortlists: Sequence[Shortlist]) -> list[Scores]:
        """The products are too small to share among threads."""
        scores = []
        for state, fits in zip(states[:, None], multiply(self._centroids, states, 1), strict=True):
            chosen = np.argpartition(-fits, self._top_k - 1)[: self._top_k]
            logits = np.empty((self._top_k, 1, self._tokens.shape[1]), np.float32)
            for cluster, out in zip(chosen.tolist(), logits, strict=True):
                self._clusters[cluster].multiply(state, out, 1)
            scores.append(Scores(self._tokens[chosen].ravel(), logits.ravel()))
        return scores
