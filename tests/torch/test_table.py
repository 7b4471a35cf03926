from tests.eager import table_tests
from tests.torch.front import front

TestTable = table_tests(front)
