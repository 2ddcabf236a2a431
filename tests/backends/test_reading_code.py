import os
import subprocess
import sys

PROGRAM = """
import types
from pytest_parity.backends.reading_code import CodeReader

limits = types.ModuleType("__main__.limits")
vars(limits).update(LOW=1, HIGH=2, STEP=3, WIDTH=4, DEPTH=5)

def forward():
    return limits.LOW + limits.HIGH + limits.STEP + limits.WIDTH + limits.DEPTH

reader = CodeReader(["__main__"], is_apart=lambda kind: False)
reader.read(forward)
print(reader.digest)
"""


def digest_under(hash_seed):
    environment = {**os.environ, "PYTHONHASHSEED": str(hash_seed)}
    return subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)


def test_code_that_reads_constants_of_a_module_has_one_digest_in_every_interpreter():
    assert digest_under(1) == digest_under(2)
