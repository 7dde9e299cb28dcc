"""PyTorch Geometric and DGL."""

from torchwise.spec.library import BATCH_NORM, Library, Rate

_GEOMETRIC = r"torch_geometric\.nn\.(?:\w+\.)*"

LIBRARY = Library(
    modules=[rf"{_GEOMETRIC}MessagePassing"],
    plain_objects=[r"torch_geometric\.data\.[\w.]+"],
    layers=[
        rf"{_GEOMETRIC}(?:(?!Simple|LG|WL|Point|PPF|\w*Edge|GIN|Hetero)\w+Conv|\w*Linear|MLP|BatchNorm)",
        r"dgl\.nn\.(?:\w+\.)*(?:Graph|GAT|GATv2|SAGE|RelGraph|Cheb|TAG|SG|GatedGraph|HGT)Conv",
    ],
    mode_layers={rf"{_GEOMETRIC}BatchNorm": BATCH_NORM},
    dropout_rates={rf"{_GEOMETRIC}[A-Z]\w+": Rate(None, "dropout", False)},
)
