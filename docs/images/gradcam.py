"""Draws the README's Grad-CAM figure. Requires the vision extra and scikit-image's sample data."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from skimage import data

import fvr_keras as fvr
from fvr_keras.overlays import draw_grid, overlay

# Maps each title to an image and the ImageNet class index to explain.
EXAMPLES = {
    "tabby cat": (data.chelsea(), 281),
    "espresso": (data.coffee(), 967),
    "space shuttle": (data.astronaut(), 812),
    "crash helmet": (data.astronaut(), 518),
    "missile": (data.rocket(), 657),
}

source_images, classes = zip(*EXAMPLES.values(), strict=True)
images = np.stack([ImageOps.fit(Image.fromarray(image), (320, 320)) for image in source_images])
model = fvr.models.create("resnet18", 1000, (320, 320, 3), weights="imagenet")
maps = fvr.GradCAM(model)(images, classes)
figure = draw_grid({"photo": images, "Grad-CAM": overlay(images, maps)}, list(EXAMPLES))
figure.savefig(Path(__file__).with_suffix(".jpg"))
