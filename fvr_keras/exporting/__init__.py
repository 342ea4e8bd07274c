"""Model export for inference."""

from fvr_keras.exporting.formats import ExportReport, export

__all__ = ["ExportReport", "export"]
