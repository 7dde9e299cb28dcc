"""TorchMetrics."""

from torchwise.spec.library import Collective, Library

METRIC = "torchmetrics.Metric"
#: Calling a metric adds to its state too.
UPDATE, COMPUTE, RESET = "update", "compute", "reset"

_CLASS = r"torchmetrics\.(?!functional|utilities)(?:[a-z_]+\.)*[A-Z]\w*"

LIBRARY = Library(
    classes={_CLASS: METRIC, r"torchmetrics\.Metric\.clone": METRIC},
    collectives={r"torchmetrics\.Metric\.compute": Collective(made_without="sync_on_compute")},
)
