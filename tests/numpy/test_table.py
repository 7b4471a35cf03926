from tests.eager import table_tests
from tests.numpy.front import front

TestTable = table_tests(front)
