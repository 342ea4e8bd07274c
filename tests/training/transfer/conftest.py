import pytest

from fvr_keras.models import pretrained
from fvr_keras.models.network import Network
from fvr_keras.training import defaults


@pytest.fixture
def install_backbone(monkeypatch):
    """Returns a function that replaces every pretrained backbone with the given body."""

    def replace_backbone(apply_backbone):
        backbone = Network(apply_backbone, pretraining_statistics=(127, 64**2))
        monkeypatch.setattr(pretrained, "load_pretrained", lambda *_: backbone)
        monkeypatch.setattr(defaults, "is_installed", lambda module: True)

    return replace_backbone
