"""Trains a small classifier on random images. This is train.py with its pitfalls corrected."""

import copy

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

device = "cuda" if torch.cuda.is_available() else "cpu"


class Classifier(nn.Module):
    def __init__(self, width=64, depth=2):
        super().__init__()
        self.stem = nn.Linear(28 * 28, width)
        self.blocks = nn.ModuleList([nn.Linear(width, width) for _ in range(depth)])
        self.dropout = nn.Dropout(0.2)
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        features = self.stem(images.flatten(1))
        for block in self.blocks:
            features = block(features).relu()
        return self.head(self.dropout(features))


def train_epoch(model, loader, optimizer):
    model.train()
    total = 0
    for images, labels in loader:
        images = images.to(device)
        labels = labels.to(device)
        loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.detach()
    print(f"loss {total / len(loader):.3f}")


@torch.no_grad()
def evaluate(model, loader):
    model.eval()
    correct = 0
    for images, labels in loader:
        predictions = model(images.to(device)).argmax(dim=1)
        correct += (predictions == labels.to(device)).sum().item()
    return correct / len(loader.dataset)


def main():
    data = TensorDataset(torch.randn(256, 1, 28, 28), torch.randint(10, (256,)))
    loader = DataLoader(data, batch_size=32, shuffle=True)
    model = Classifier()
    model.to(device)
    optimizer = torch.optim.Adam(model.parameters())
    best_accuracy, best_weights = 0, None
    for _ in range(3):
        train_epoch(model, loader, optimizer)
        accuracy = evaluate(model, loader)
        if accuracy >= best_accuracy:
            best_accuracy, best_weights = accuracy, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_weights)
    print(f"best accuracy {best_accuracy:.2f}")


if __name__ == "__main__":
    main()
