"""ResNet-18 with a new head for five kinds of flowers: an ImageNet backbone on a small task."""

from pathlib import Path

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModelForImageClassification

from models.resnet import build_with_files, read_images
from models.workload import Workload

REPOSITORY = "microsoft/resnet-18"
PENALTY = 20


def build(data: Path, out: Workload) -> None:
    train, calib, test = (
        sorted((data / "flowers" / split).glob("*/*")) for split in ("train", "calib", "test")
    )
    kinds = sorted({file.parent.name for file in train})
    train_labels, labels = ([kinds.index(x.parent.name) for x in each] for each in (train, test))
    network = AutoModelForImageClassification.from_pretrained(REPOSITORY).eval()
    with torch.no_grad():
        batches = torch.from_numpy(read_images(train)["pixel_values"]).split(32)
        features = torch.cat([network.resnet(x).pooler_output.flatten(1) for x in batches])
    fitted = LogisticRegression(alpha=PENALTY, max_iter=1000).fit(features, train_labels)
    network.classifier[1] = head = torch.nn.Linear(features.shape[1], len(kinds))
    head.weight.data, head.bias.data = (
        torch.from_numpy(each.astype(np.float32)) for each in (fitted.coef_, fitted.intercept_)
    )
    build_with_files(network, calib, test, labels, out)
