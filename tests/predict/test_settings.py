import pytest

from nnunet_fbp import Predictor
from tests.support.models import stock_model


@pytest.mark.parametrize(
    ("names", "options", "step"),
    [
        (["Liver", "left kidney", "aorta"], {}, 0.75),
        (["Liver", "left kidney"], {"exact": True}, 0.5),
        (["liver", "liver tumor"], {}, 0.5),
        (["liver", "tumour"], {"organs": ["liver"]}, 0.5),
        (["lung_left", "lung_airways"], {}, 0.5),
        (["class 1"], {}, 0.5),
    ],
)
def test_a_stock_model_gets_fewer_tiles_only_if_all_its_labels_are_whole_organs(tmp_path, names, options, step):
    labels = {name: value for value, name in enumerate(["background", *names])}
    settings = Predictor(stock_model(tmp_path, labels=labels), **options).settings
    assert (settings.step_size, settings.stock_tiles) == (step, step == 0.5)
