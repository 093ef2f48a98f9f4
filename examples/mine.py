"""The two methods of docs/own-method.md. Copy this file to start your own."""

import torch
import torch.nn.functional as F

import hidekit


class MergedLoRA(hidekit.Method):
    """A LoRA in each block, averaged over the tasks, and a head fitted to class Gaussians."""

    class Settings:
        rank: int = 4
        lr: float = 0.0003

    def learn(self, task):
        merged = self.kept.get("lora", self.new_lora(self.config.rank))
        lora = merged.to(self.backbone.device, copy=True)
        head = torch.zeros(len(task.classes), self.backbone.width, device=lora.device)

        def loss(pixels, labels):
            return F.cross_entropy(self.backbone(pixels, edit=self.lora(lora)) @ head.T, labels)

        self.train(task, loss, (lora, self.config.lr), (head, self.config.head_lr))
        self.kept["lora"] = merged.lerp(lora.detach().cpu(), 1 / (task.index + 1))
        self.keep_gaussians(task, self.features(task.images))
        self.kept["weight"], self.kept["bias"] = self.fit_head(self.gaussians())

    def features(self, images):
        edit = self.lora(self.kept["lora"])
        return self.extract(images, lambda pixels: self.backbone(pixels, edit=edit))

    def score(self, features):
        return F.linear(features, self.kept["weight"], self.kept["bias"])


class Replay(hidekit.Method):
    """A linear head that trains on each batch with as many stored images, five kept of a class."""

    def learn(self, task):
        for name, rows in {"pixels": self.pixels(task.images), "labels": task.labels}.items():
            self.append(name, torch.cat([of_class[:5] for of_class in task.by_class(rows)]))
        head = self.append("head", torch.zeros(len(task.classes), self.backbone.width))
        head = self.kept["head"] = head.to(self.backbone.device)

        def loss(pixels, labels):
            rows = torch.randint(len(self.kept["labels"]), [len(labels)])
            pixels = torch.cat([pixels, self.kept["pixels"][rows].to(pixels)])
            labels = torch.cat([labels + task.classes.start, self.kept["labels"][rows].to(labels)])
            return F.cross_entropy(self.backbone(pixels) @ head.T, labels)

        self.train(task, loss, (head, self.config.head_lr))

    def score(self, features):
        return features @ self.kept["head"].T
