"""Long top-level scripts, as beginners write them: one experiment after another, with the same names each time."""

HEAD = """import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
data = TensorDataset(torch.randn(512, 20), torch.randint(0, 3, (512,)))
train_loader = DataLoader(data, batch_size=32, shuffle=True)
test_loader = DataLoader(data, batch_size=32)
"""


def experiment(number):
    """Four cells, 28 lines, and no fault."""
    return [
        f"""model = nn.Sequential(nn.Linear(20, {32 + number}), nn.Dropout(), nn.Linear({32 + number}, 3)).to(device)
criterion = nn.CrossEntropyLoss()
optimizer = torch.optim.Adam(model.parameters(), lr=0.00{number + 1})
losses = []
""",
        f"""for epoch in range(5):
    model.train()
    total = 0
    for x, y in train_loader:
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        out = model(x)
        loss = criterion(out, y)
        loss.backward()
        optimizer.step()
        total += loss.item()
    losses.append(total / len(train_loader))
    print("run {number}", epoch, total)
""",
        f"""model.eval()
correct = 0
with torch.no_grad():
    for x, y in test_loader:
        x, y = x.to(device), y.to(device)
        predicted = model(x).argmax(1)
        correct += (predicted == y).sum().item()
print("accuracy {number}", correct / 512)
""",
        f"""print(losses)
print("run {number}")
print("done")
""",
    ]


def cells(count):
    return [HEAD, *(cell for number in range(count) for cell in experiment(number))]
