import argparse
from pathlib import Path

from tools.libcuda import library

parser = argparse.ArgumentParser(prog="python -m tools.libcuda")
parser.add_argument("--build", type=Path, metavar="DIR", required=True)
library.export((), parser.parse_args().build)
