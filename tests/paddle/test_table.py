from tests.eager import table_tests
from tests.paddle.front import bridge

OPERATORS = (
    "binary_cross_entropy_with_logits", "cross_entropy", "nll_loss", "kl_div", "hsigmoid_loss",
    "dropout", "sigmoid_focal_loss",
)  # fmt: skip

TestTable = table_tests(bridge, *OPERATORS, dtypes=("float32", "bfloat16"))
