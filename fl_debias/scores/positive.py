"""Which of two classes is the one to find. It is the second, and names may say otherwise."""

import re

from torch import Tensor

from fl_debias.base.errors import UserError
from fl_debias.tasks.base import Task

_NEGATIVE = re.compile(
    r"(?i)(no|non|not|never|neg|negative|false|normal|healthy|well|benign|control|absent|none"
    r"|alive|survived|ok|n|nein)([\W_].*)?|[-<0].*"
)
_POSITIVE = re.compile(r"(?i)(yes|y|ja|pos|positive|true|abnormal|malignant|case|present|1|\+)")


def require_findable(task: Task, counts: Tensor, is_ordered: bool) -> None:
    """For decision.sensitivity. `counts` are the training rows by group."""
    if not task.is_yes_or_no:
        raise UserError("decision.sensitivity needs two classes, or several yes-or-no labels.")
    if task.reads != "names" or is_ordered:
        return
    first, second = task.names
    signs = [bool(_POSITIVE.fullmatch(n)) - bool(_NEGATIVE.fullmatch(n)) for n in task.names]
    is_rarer = counts[1].sum() < counts[0].sum()
    if signs[0] > signs[1] or (signs[0] == signs[1] and not is_rarer):
        raise UserError(
            f"Which class is decision.sensitivity to find? List it last: data.classes={second},"
            f"{first} finds '{first}', and data.classes={first},{second} finds '{second}'."
        )
