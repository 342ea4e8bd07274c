"""Transfer learning: a linear probe on a pretrained backbone, then optional fine-tuning."""
