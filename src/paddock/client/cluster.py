"""The client's call about the cluster. It needs an admin's key."""

from paddock.client.transport import Transport
from paddock.spec.cluster import ClusterReport


class ClusterCalls(Transport):
    def cluster(self) -> ClusterReport:
        """Nodes, their use, unmet demand and each model's replicas. It needs an admin's key."""
        return self._call(ClusterReport, "/cluster")
