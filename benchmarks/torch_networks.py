"""PyTorch ports of the built-in networks, channels last, with equal layers and parameter counts."""

import torch
import torchvision
from torch import Tensor, nn
from torch.nn import functional


def create_network(name: str, class_count: int) -> nn.Module:
    builders = {
        "convnet": build_convnet,
        "resnet18": build_resnet18,
        "mobilenet_v2": build_mobilenet_v2,
        "enet": ENet,
    }
    return builders[name](class_count).to(memory_format=torch.channels_last)


def build_resnet18(class_count: int) -> nn.Module:
    model = torchvision.models.resnet18(num_classes=class_count)
    model.conv1, model.maxpool = make_conv(3, 64), nn.Identity()
    return model


def build_mobilenet_v2(class_count: int) -> nn.Module:
    model = torchvision.models.mobilenet_v2(num_classes=class_count, dropout=0.0)
    model.features[0][0].stride = model.features[2].conv[1][0].stride = (1, 1)
    return model


def build_convnet(class_count: int) -> nn.Module:
    layers = [add_batch_norm(make_conv(3, 32, 4, 2, 1), make_relu())]
    for width in (64, 128):
        layers += [
            make_conv(width // 2, width),
            nn.MaxPool2d(2),
            nn.BatchNorm2d(width),
            make_relu(),
        ]
        layers += [Residual(*add_batch_norm(make_conv(width, width), make_relu()))]
    layers += [
        add_batch_norm(make_conv(128, 256), make_relu()),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
    ]
    return nn.Sequential(*layers, nn.Linear(256, class_count))


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class ENet(nn.Module):
    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.initial = make_conv(3, 13, 3, 2)
        self.initial_norm = nn.Sequential(nn.BatchNorm2d(16), nn.PReLU(16))
        self.downs = nn.ModuleList(
            [Bottleneck(16, 64, dropout=0.01), Bottleneck(64, 128, dropout=0.1)]
        )
        context = [
            Bottleneck(128, 128, dilation, 0.1, asymmetric=index % 4 == 2)
            for index, dilation in enumerate([1, 2, 1, 4, 1, 8, 1, 16] * 2)
        ]
        first_stage = [Bottleneck(64, 64, dropout=0.01) for _ in range(4)]
        self.encoders = nn.ModuleList([nn.Sequential(*first_stage), nn.Sequential(*context)])
        self.ups = nn.ModuleList([Bottleneck(128, 64), Bottleneck(64, 16)])
        self.shortcuts = nn.ModuleList(
            [add_batch_norm(make_conv(128, 64, 1)), add_batch_norm(make_conv(64, 16, 1))]
        )
        self.decoders = nn.ModuleList(
            [nn.Sequential(Bottleneck(64, 64), Bottleneck(64, 64)), Bottleneck(16, 16)]
        )
        self.logits = nn.ConvTranspose2d(16, class_count, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        x = self.initial_norm(torch.cat([self.initial(x), functional.max_pool2d(x, 2)], 1))
        pooling_indices = []
        for down, encoder in zip(self.downs, self.encoders, strict=True):
            pooled, indices = functional.max_pool2d(x, 2, return_indices=True)
            pooling_indices.append(indices)
            padding_channels = down.branch[2][1].num_features - x.shape[1]
            x = encoder(down(x, functional.pad(pooled, (0, 0, 0, 0, 0, padding_channels))))
        for up, shortcut, decoder in zip(self.ups, self.shortcuts, self.decoders, strict=True):
            x = decoder(up(x, functional.max_unpool2d(shortcut(x), pooling_indices.pop(), 2)))
        return self.logits(x)


class Bottleneck(nn.Module):
    """ENet's bottleneck. Downsamples if `width` > `in_channels`, and upsamples if it is less."""

    def __init__(
        self,
        in_channels: int,
        width: int,
        dilation: int = 1,
        dropout: float = 0,
        asymmetric: bool = False,
    ) -> None:
        super().__init__()
        inner, stride = width // 4, 2 if width > in_channels else 1
        middle: nn.Module = nn.Conv2d(inner, inner, 3, 1, dilation, dilation, bias=False)
        if asymmetric:
            middle = nn.Sequential(
                make_conv(inner, inner, (1, 5), 1, (0, 2)),
                make_conv(inner, inner, (5, 1), 1, (2, 0)),
            )
        elif width < in_channels:
            middle = nn.ConvTranspose2d(inner, inner, 3, 2, 1, 1, bias=False)
        activation = nn.PReLU if dropout else lambda _: make_relu()
        self.branch = nn.Sequential(
            add_batch_norm(make_conv(in_channels, inner, stride, stride, 0), activation(inner)),
            nn.Sequential(middle, nn.BatchNorm2d(inner), activation(inner)),
            add_batch_norm(make_conv(inner, width, 1)),
            nn.Dropout2d(dropout),
        )
        self.activation = activation(width)

    def forward(self, x: Tensor, shortcut: Tensor | None = None) -> Tensor:
        return self.activation(self.branch(x) + (x if shortcut is None else shortcut))


Size = int | tuple[int, int]


def make_conv(
    in_channels: int,
    out_channels: int,
    size: Size = 3,
    stride: int = 1,
    padding: Size | None = None,
) -> nn.Conv2d:
    return nn.Conv2d(
        in_channels,
        out_channels,
        size,
        stride,
        size // 2 if padding is None else padding,
        bias=False,
    )


def add_batch_norm(convolution: nn.Conv2d, *next_layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(convolution, nn.BatchNorm2d(convolution.out_channels), *next_layers)


def make_relu() -> nn.Module:
    return nn.ReLU(inplace=True)
