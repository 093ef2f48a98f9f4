"""The user's method of the run in `format-1/own-run`."""

import torch

import hidekit


class Nearest(hidekit.Method):
    def learn(self, task):
        groups = task.by_class(self.features(task.images))
        self.append("means", torch.stack([rows.mean(0) for rows in groups]))

    def score(self, features):
        return -torch.cdist(features.double(), self.kept["means"].double())
