"""Metrics of classification, calibration, failure detection, out-of-distribution detection and segmentation.

Each function takes NumPy arrays, lists or tensors, and returns a float, which is NaN where the metric is undefined.
They run the same code as `surefoot.score` and `surefoot.Scorer`, which also give confidence intervals.

Example:
    >>> from surefoot import metrics
    >>> round(metrics.ece([[0.7, 0.2, 0.1], [0.9, 0.05, 0.05]], [0, 0]), 3)
    0.2
"""

# Importing a module here also registers the metrics that it defines.
from surefoot.metrics import abstention, ratios  # noqa: F401
from surefoot.metrics.class_functions import balanced_accuracy as balanced_accuracy
from surefoot.metrics.class_functions import class_aupr as class_aupr
from surefoot.metrics.class_functions import class_auroc as class_auroc
from surefoot.metrics.class_functions import npv as npv
from surefoot.metrics.class_functions import ppv as ppv
from surefoot.metrics.class_functions import sensitivity as sensitivity
from surefoot.metrics.class_functions import sensitivity_at_specificity as sensitivity_at_specificity
from surefoot.metrics.class_functions import specificity as specificity
from surefoot.metrics.class_functions import specificity_at_sensitivity as specificity_at_sensitivity
from surefoot.metrics.functions import accuracy as accuracy
from surefoot.metrics.functions import adaptive_ece as adaptive_ece
from surefoot.metrics.functions import augrc as augrc
from surefoot.metrics.functions import aupr as aupr
from surefoot.metrics.functions import aurc as aurc
from surefoot.metrics.functions import auroc as auroc
from surefoot.metrics.functions import brier as brier
from surefoot.metrics.functions import classwise_ece as classwise_ece
from surefoot.metrics.functions import dice as dice
from surefoot.metrics.functions import ece as ece
from surefoot.metrics.functions import mce as mce
from surefoot.metrics.functions import miou as miou
from surefoot.metrics.functions import nll as nll
from surefoot.metrics.functions import ood_aupr_in as ood_aupr_in
from surefoot.metrics.functions import ood_aupr_out as ood_aupr_out
from surefoot.metrics.functions import ood_auroc as ood_auroc
from surefoot.metrics.functions import ood_fpr95 as ood_fpr95
from surefoot.metrics.smooth_calibration import smooth_ece as smooth_ece

__all__ = [name for name, value in list(globals().items()) if callable(value)]
