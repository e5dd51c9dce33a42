"""A whole model on the kernels: a batch of tokens in, logits out."""

from collections.abc import Sequence

from paddock.engine import _kernels
from paddock.engine.adapter import own_embeddings
from paddock.engine.cache.cache import CacheShape
from paddock.engine.cpu.cache_memory import CacheMemory
from paddock.engine.cpu.workspace import Workspace
from paddock.engine.executor import Copy, Segment
from paddock.engine.graph import Attention, DeltaRule, Graph, Op
from paddock.engine.tensors import Floats, Tensors, widen_bf16


class CpuExecutor:
    def __init__(
        self,
        graph: Graph,
        tensors: Tensors,
        threads: _kernels.Threads,
        cache: CacheShape,
        *,
        step_tokens: int,
        max_context: int,
    ) -> None:
        self.memory = CacheMemory(graph.ops, cache)
        self._threads = threads
        self._workspace = workspace = Workspace(graph, step_tokens, max_context)
        self._tables = [(each, tensors[each.table].arrays["values"]) for each in graph.embeddings]
        self._kernels: list[_kernels.Op] = []
        last_to_remember = max(index for index, op in enumerate(graph.ops) if _remembers(op))
        for index, op in enumerate(graph.ops):
            kernels = workspace.bind(op, tensors, self.memory, place=index)
            if index == last_to_remember:
                # Once the cache has all that it keeps, a token matters only if its logits do.
                earlier = {each.name for done in graph.ops[: index + 1] for each in done.buffers()}
                later = (each for coming in graph.ops[index:] for each in coming.buffers())
                live = (each for each in later if each.name in earlier and each.rows == 1)
                kernels.insert(1, workspace.bind_keep_outputs(live))
            self._kernels += kernels
        self._hidden, self._logits = map(workspace.view, graph.head.buffers())

    def copy(self, copy: Copy) -> None:
        self.memory.copy(copy)

    def run(self, token_ids: Sequence[int], segments: Sequence[Segment]) -> Floats:
        ids, own = own_embeddings(token_ids, segments)
        for embedding, table in self._tables:
            rows = widen_bf16(table[ids])
            for row, values in own.items():
                rows[row] = values
            self._workspace.embed(embedding, rows)
        self._threads.run(self._kernels, segments)
        return self._logits[: sum(segment.outputs for segment in segments)]

    def hidden(self, outputs: range) -> Floats:
        return self._hidden[outputs.start : outputs.stop]


def _remembers(op: Op) -> bool:
    return isinstance(op, DeltaRule) or (isinstance(op, Attention) and op.stores)
