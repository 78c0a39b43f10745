from dataclasses import replace

import numpy as np
import pytest
from rich.console import Console

from mink import IGNORE_LABEL
from mink.data import Classes
from mink.inference.metrics import Scores, confusion_matrix
from mink.reporting.tables import score_table


def test_scores_by_hand_with_an_absent_and_an_only_predicted_class():
    truth = np.array([0, 0, 0, 1, 1, IGNORE_LABEL])
    prediction = np.array([0, 0, 1, 1, 2, 3])
    scores = Scores(Classes.parse(list("abcd")), confusion_matrix(truth, prediction, 4))
    assert scores.iou == pytest.approx({"a": 200 / 3, "b": 100 / 3, "c": 0, "d": None})
    assert scores.class_accuracy == pytest.approx({"a": 200 / 3, "b": 50, "c": None, "d": None})
    assert (scores.miou, scores.macc, scores.accuracy) == pytest.approx((100 / 3, 175 / 3, 60))
    assert (scores.majority_guess().miou, scores.majority_guess().accuracy) == (30, 60)


@pytest.mark.parametrize(("rule", "divisor", "miou", "subset"), [("skip", 2, 100, 100), ("zero", 3, 200 / 3, 50)])
def test_an_absent_class_follows_the_benchmark_s_rule_which_the_table_states(rule, divisor, miou, subset):
    classes = replace(Classes.parse(list("abc")), absent=rule, subsets={"last_two": ["b", "c"]})
    scores = Scores(classes, np.diag([4, 1, 0]))
    assert scores.iou == {"a": 100, "b": 100, "c": None}
    assert (scores.miou_classes, scores.miou, scores.subset_miou) == (
        divisor,
        pytest.approx(miou),
        {"last_two": subset},
    )
    console = Console(record=True, width=100)
    console.print(score_table(scores))
    text = " ".join(console.export_text().split())
    assert f"mean of {divisor} classes" in text
    assert "c n/a n/a 0" in text
    assert ("count n/a as 0" if rule == "zero" else "skip n/a") in text
