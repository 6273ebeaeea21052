"""Pages of metrics, read as Prometheus reads them."""

from prometheus_client.parser import text_string_to_metric_families


class Page:
    def __init__(self, text):
        self.families = list(text_string_to_metric_families(text))
        self.samples = [sample for family in self.families for sample in family.samples]

    def values(self, name, **labels):
        return [sample.value for sample in self._matching(name, labels)]

    def holders(self, **labels):
        """(cluster, pod) of each series of the join."""
        series = self._matching("stc_npu_allocation_info", labels)
        return [(int(each.labels["npc_cluster"]), each.labels["holder_pod"]) for each in series]

    def _matching(self, name, labels):
        wanted = {label: str(value) for label, value in labels.items()}.items()
        return [x for x in self.samples if x.name == name and wanted <= x.labels.items()]
