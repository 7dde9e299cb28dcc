"""A small classifier whose first Linear does not fit its input."""

import torch
from torch import nn
from torch.utils.data import DataLoader


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(3, 6, 5), nn.Conv2d(6, 16, 3)
        self.pool = nn.MaxPool2d(2)
        self.fc = nn.Linear(16 * 5 * 5, 10)

    def forward(self, images):
        x = self.pool(self.conv1(images).relu())
        x = self.pool(self.conv2(x).relu())
        x = x.flatten(1)
        return self.fc(x)


net = Net()
for images in DataLoader(torch.rand(100, 3, 32, 32), batch_size=32):
    scores = net(images)
